"""The unit families of the GPU kernels. Each is one file here, named after its `Layer.kernel`.

A family's Triton functions work on a tile, and `parameters` is a tuple of tiles of its `kernel_parameters`:

- `draw(x, u, parameters)` gives new statistics from uniforms u, where x is the first parameter plus the field.
- `log_normalizer(field, parameters)` gives each row's term of A(field).
- `energy(statistic, parameters)` is needed only if the energy is not minus the first parameter times the statistic.

`expected(x, u, parameters)` is `draw` in torch, against which the kernels check themselves. It must not fall as
x rises, which holds for a draw by the inverse distribution function.
"""

from ...units import load_families

FAMILIES = load_families(__name__, __path__)
