"""Find the graphical model behind a Pyro program.

`tracer` runs the program once and, with `dependence`, sees which sites each site was computed from. `probes`
confirms every independence that this suggests, by a `replay` at other values. The result is a `graph` of `site`s.
"""
