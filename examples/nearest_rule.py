"""The twin of contracts/examples/Nearest.sol."""

from fl_chain import Cohort, Verdict


def nearest(cohort: Cohort) -> Verdict:
    count = len(cohort.norms)
    totals = cohort.measurements.squared_distances.sum(axis=1).tolist()
    limit = sorted(totals)[cohort.trusted - 1]
    return Verdict([int(total <= limit) for total in totals], sorted(cohort.norms)[count // 2], {})
