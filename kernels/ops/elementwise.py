"""The table of ops that are NumPy's ufuncs, and their other names."""

from collections.abc import Callable

import numpy as np

from millstream.kernels.ops.builders import Op
from millstream.kernels.ops.ufuncs import from_ufunc as from_ufunc
from millstream.memory.buffer import Buffer

# These tell type checkers how many outputs an op has.
_single: Callable[[np.ufunc], Op[Buffer]] = from_ufunc
_pair: Callable[[np.ufunc], Op[tuple[Buffer, Buffer]]] = from_ufunc

add = _single(np.add)
subtract = _single(np.subtract)
multiply = _single(np.multiply)
divide = _single(np.divide)
floor_divide = _single(np.floor_divide)
remainder = _single(np.remainder)
fmod = _single(np.fmod)
divmod = _pair(np.divmod)
power = _single(np.power)
float_power = _single(np.float_power)
negative = _single(np.negative)
positive = _single(np.positive)
absolute = _single(np.absolute)
fabs = _single(np.fabs)
sign = _single(np.sign)
conjugate = _single(np.conjugate)
reciprocal = _single(np.reciprocal)
square = _single(np.square)
sqrt = _single(np.sqrt)
cbrt = _single(np.cbrt)
gcd = _single(np.gcd)
lcm = _single(np.lcm)
hypot = _single(np.hypot)
heaviside = _single(np.heaviside)
maximum = _single(np.maximum)
minimum = _single(np.minimum)
fmax = _single(np.fmax)
fmin = _single(np.fmin)

floor = _single(np.floor)
ceil = _single(np.ceil)
trunc = _single(np.trunc)
rint = _single(np.rint)
modf = _pair(np.modf)
frexp = _pair(np.frexp)
ldexp = _single(np.ldexp)
copysign = _single(np.copysign)
nextafter = _single(np.nextafter)
spacing = _single(np.spacing)

exp = _single(np.exp)
exp2 = _single(np.exp2)
expm1 = _single(np.expm1)
log = _single(np.log)
log2 = _single(np.log2)
log10 = _single(np.log10)
log1p = _single(np.log1p)
logaddexp = _single(np.logaddexp)
logaddexp2 = _single(np.logaddexp2)

sin = _single(np.sin)
cos = _single(np.cos)
tan = _single(np.tan)
arcsin = _single(np.arcsin)
arccos = _single(np.arccos)
arctan = _single(np.arctan)
arctan2 = _single(np.arctan2)
sinh = _single(np.sinh)
cosh = _single(np.cosh)
tanh = _single(np.tanh)
arcsinh = _single(np.arcsinh)
arccosh = _single(np.arccosh)
arctanh = _single(np.arctanh)
deg2rad = _single(np.deg2rad)
rad2deg = _single(np.rad2deg)
radians = _single(np.radians)
degrees = _single(np.degrees)

equal = _single(np.equal)
not_equal = _single(np.not_equal)
less = _single(np.less)
less_equal = _single(np.less_equal)
greater = _single(np.greater)
greater_equal = _single(np.greater_equal)
isfinite = _single(np.isfinite)
isinf = _single(np.isinf)
isnan = _single(np.isnan)
signbit = _single(np.signbit)

logical_and = _single(np.logical_and)
logical_or = _single(np.logical_or)
logical_xor = _single(np.logical_xor)
logical_not = _single(np.logical_not)
bitwise_and = _single(np.bitwise_and)
bitwise_or = _single(np.bitwise_or)
bitwise_xor = _single(np.bitwise_xor)
invert = _single(np.invert)
left_shift = _single(np.left_shift)
right_shift = _single(np.right_shift)
bitwise_count = _single(np.bitwise_count)

vecdot = _single(np.vecdot)

abs = absolute
true_divide = divide
mod = remainder
pow = power
conj = conjugate
asin = arcsin
acos = arccos
atan = arctan
atan2 = arctan2
asinh = arcsinh
acosh = arccosh
atanh = arctanh
bitwise_not = invert
bitwise_invert = invert
bitwise_left_shift = left_shift
bitwise_right_shift = right_shift
