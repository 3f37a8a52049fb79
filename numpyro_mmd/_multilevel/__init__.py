"""Multilevel models: group effects are integrated out, and not maximised over.

1. Start from the pooled robust fit, and from effects that no one row can drag.
2. Find the effects' Normal law given the data, and their scales, from the working likelihood of
   the rows and groups that are plausible.
3. Minimise the MMD loss, averaged over that law, for the coefficients and the response's scale.

A draw of the effects from their law given the data is distributed, with the data, as the true
effects are. So the gradient of step 3 has a mean of 0 at the truth, however small the groups.
"""
