"""The main constants of the default estimator, and the main levels at which it warns.

Other constants stand beside the code that uses them. Many are tolerances, numbers of nodes or
budgets, but some change the estimate too: Huber's constant in a multilevel start, the scale of the
prior on a network's weights, and the ratio at which a response deceives the kernel, among others.
Each kernel's default bandwidth, 1.9 spreads for the Gaussian, is its public ``width``.
"""

# ---- Rows ------------------------------------------------------------------------------------
#: A row is implausible if its excess NLL exceeds this: (z² - 1) / 2 at z = 3, for a Normal.
PLAUSIBLE = 4.0
#: A response near the bulk is set aside if its excess NLL exceeds this, as about 1 row in 10,000
#: does under the model.
IMPOSSIBLE = 8.0
#: Under the Fisher kernel, the rows in a tail are set aside at this rate of false discoveries.
IMPOSSIBLE_DISCOVERIES = 0.02
#: Beyond this excess NLL, 7 standard deviations for a Normal, a row is no part of any skewed tail.
GROSS = 24.0
#: The share of rows drawn from the fitted model that `Fit.outliers` would flag.
FLAG_RATE = 0.002

# ---- Screening the covariates ----------------------------------------------------------------
#: An interval must gain log(2m / this) in log-likelihood, for m axes: the threshold.
SCREENING_FALSE_ALARM = 0.05
#: No explanation pays more than this excess NLL for a response, since any may be wild.
WILD = 5.0
#: In robust deviations: where a tail begins, and where it is far out. Beyond that, the threshold
#: falls by 2 log(z / FAR), or twice that behind a valley, to no less than `LEAST_THRESHOLD`.
NEAREST, FAR, LEAST_THRESHOLD = 1.0, 5.0, -2.0
#: A valley is an empty interval of this length on the scale arcsinh(z): a factor of 2, far out.
GAP = 0.7
#: Or it holds less than this share of the rows of a window beyond it, by this many standard errors.
VALLEY_DEPTH, VALLEY_ERRORS = 0.6, 3.0
#: Added to the threshold for each row that is not far out, since every model is a little wrong.
#: A label holds a fraction of the information of another response, and pays a fraction.
ROW_PENALTY, LABEL_ROW_PENALTY = 0.05, 0.015
#: A fit rejects a set of rows if it finds this share of them implausible.
NEARLY_ALL = 0.9
#: With fewer rows for each coefficient, the bulk fits so closely that any tail contradicts it.
ROWS_PER_COEFFICIENT = 5
#: An interval that stays in is named if it moves an estimate by this many standard errors.
NOTABLE_SE = 2.0
#: Setting aside more than this share of the rows draws a warning.
MANY_SET_ASIDE = 0.1

# ---- Choosing between two fits ---------------------------------------------------------------
#: The chance that a stage leaves the efficient fit although the model is right.
FALSE_ALARM = 0.002
#: With fewer than FEW_ROWS rows for each coefficient, a fit's outliers stand only if clean rows
#: would show their like with less than this chance, by Bonferroni's bound.
FEW_ROWS, BY_CHANCE = 20, 0.1
#: Two fits differ materially if their rows' laws lie this far apart, as a root mean square in
#: standard deviations. Every model is a little wrong, so significance alone means nothing.
MATERIAL_SD = 0.1
#: Where the data cannot choose between two fits, this distance between them draws a warning.
ALARMING_SD = 0.2

# ---- The bandwidth ---------------------------------------------------------------------------
#: The efficiency at the model that the bandwidth aims for: a Normal's at 1.9 spreads, rounded down.
EFFICIENCY = 0.945
#: The factors on the default bandwidth that may reach it. Beyond 1.5, outliers gain more than the
#: efficiency does.
WIDER = (1.0, 1.15, 1.3, 1.5)
#: Where the widest of them stays below this efficiency, the Fisher kernel's 94% is taken instead.
LEAST_EFFICIENCY = 0.88
#: So it is for counts of which less than this share is above 0. A Gaussian kernel then weighs the
#: rows as Brier's score does, and can take nearly all the events for outliers.
RARE_EVENTS = 0.15
#: Bandwidths in spreads, for a Gaussian kernel: the pilot's, the narrowest that a fit is compared
#: with, and those that it may take if outliers lie near the bulk.
PILOT_WIDTH = 1.0
NARROWEST_WIDTH = 0.5
NARROWER_WIDTHS = (0.7, 1.0, 1.4, 1.9)
#: Narrow kernels agree if the fit at one spread has gone less than this share of the way from the
#: narrowest fit to the efficient one. Outliers 4 spreads away give 0.15, and skewed noise 0.4.
PLATEAU = 0.28

# ---- Priors ----------------------------------------------------------------------------------
#: The ordinary fit without the outliers takes over once the loss would let a prior move a
#: parameter this many standard errors further than the likelihood does.
GIVING_WAY_SE = 0.4
#: A prior can sink a scale if it would move a likelihood's estimate by this many standard errors.
#: The loss moves about four times as far at first, and then holds less and less.
SINKING_SE = GIVING_WAY_SE / 4
#: A prior is reported if it gives data like these less than this chance.
CONFLICT = 1e-4

# ---- Labels ----------------------------------------------------------------------------------
#: The kernel on a label of probability p has the factor (p + LABEL_FLOOR × mean p) ** -LABEL_POWER.
#: A power of 1 is fully efficient and not robust. Without the floor, a wrong label that the start
#: thought impossible would draw the fit to it.
LABEL_POWER = 0.85
LABEL_FLOOR = 0.02

# ---- Group effects ---------------------------------------------------------------------------
#: In the effects' likelihood a row has the weight expit(2 (HALF_WEIGHT - excess NLL)): one half at
#: 3.3 standard deviations of a Normal, and 99% at 2.6.
HALF_WEIGHT = 5.0
#: The chance that clean data have an outlying group in some set. Leaving one out moves a scale by
#: about a standard error.
GROUP_FALSE_ALARM = 0.025

# ---- Many coefficients -----------------------------------------------------------------------
#: A joint mode can pass through outliers if there are this many coefficients for each row: under
#: fixed priors, and if each has a scale of its own.
MANY_COEFFICIENTS, MANY_SHRUNK = 0.5, 0.1

# ---- Recursive models ------------------------------------------------------------------------
#: A response with this excess NLL, 3.5 standard deviations for a Normal, does not feed the state.
OUT_OF_THE_STATE = 5.6
#: Unless it follows SHORT_PATCH such responses in a row. Its powers are tried too, up to this share
#: of the series.
SHORT_PATCH, LONGEST_PATCH = 4, 0.2

# ---- Warnings --------------------------------------------------------------------------------
#: A subgroup's spread is unequal if it is this many times the others'.
UNEQUAL_SPREAD = 2.5
#: A value is a heap if it holds this share of the rows beyond those that are expected or flagged.
HEAP = 0.05
#: Outliers among few rows are in doubt if they leave fewer residual degrees of freedom than this,
#: or no more than this many for each of them.
FEWEST_RESIDUAL_DF, DF_PER_OUTLIER = 10, 2
#: Unless clean rows would lie so close together less often than this. Such a fit is far off.
QUIET_MISS = 1e-4
