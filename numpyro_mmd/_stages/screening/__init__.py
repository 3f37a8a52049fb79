"""Rows that no kernel on the response could discount: wrong covariates, and hidden responses.

For an interval in the tail of a covariate, three explanations of its rows' responses are compared:
the model holds there, the curve bends there, or the values are wrong and so as good as missing.
`rule` acts on what is clearly wrong, and reports what is doubtful.
"""
