"""Laws from the literature. Their intervals hold a typical error of the formula, and no noise of their own."""

import math

from isoflop.laws.form import Form
from isoflop.laws.law import Law, Span

# The runs in Figure 4 of Hoffmann et al., as Besiroglu et al. digitised them.
_CHINCHILLA = Span(params=(5.7e7, 1.6e10), tokens=(8.2e8, 3.2e11), flops=(1.4e18, 1.3e22), tokens_per_param=(0.46, 340))
# The 182 runs to which Muennighoff et al. fitted their two decay constants.
_DATABLATIONS = Span(
    params=(7.1e6, 8.7e9),
    tokens=(1e8, 9e11),
    flops=(4.3e15, 9.3e21),
    tokens_per_param=(0.091, 6.4e4),
    epochs=(1.0, 9000.0),
)

PUBLISHED = {
    "hoffmann": Law(
        Form(E=1.69, A=406.4, B=410.7, alpha=0.34, beta=0.28),
        name="hoffmann",
        span=_CHINCHILLA,
        counting="total",
        source="Hoffmann et al., arXiv 2203.15556, Approach 3 with its constants as printed",
    ),
    "besiroglu": Law(
        Form(E=1.8172, A=482.01, B=2085.43, alpha=0.3478, beta=0.3658),
        name="besiroglu",
        span=_CHINCHILLA,
        counting="total",
        source="Besiroglu et al., arXiv 2404.10102, a refit of Hoffmann's runs",
    ),
    "muennighoff": Law(
        Form(
            E=math.exp(0.6254804),
            A=math.exp(6.255414),
            B=math.exp(7.3049974),
            alpha=0.3526596,
            beta=0.3526596,
            rd_star=15.387756,
            rn_star=5.309743,
        ),
        name="muennighoff",
        span=_DATABLATIONS,
        counting="total",
        source="Muennighoff et al., arXiv 2305.16264, with repeated data",
    ),
}


def for_repeats(law: Law) -> Law:
    """The law for a run of more than one epoch: itself if it models repeats, or else with the published decays."""
    published = PUBLISHED["muennighoff"].form
    return law if law.form.models_repeats else law.with_forms(lambda form: form.with_repeats_of(published))
