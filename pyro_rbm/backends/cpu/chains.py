from ..reference import ReferenceChains


class NumbaChains(ReferenceChains):
    name = "numba"
