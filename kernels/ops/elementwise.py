"""The table of ops that are NumPy's ufuncs, and their other names."""

import numpy as np

from millstream.kernels.ops.ufuncs import from_ufunc as from_ufunc

add = from_ufunc(np.add)
subtract = from_ufunc(np.subtract)
multiply = from_ufunc(np.multiply)
divide = from_ufunc(np.divide)
floor_divide = from_ufunc(np.floor_divide)
remainder = from_ufunc(np.remainder)
fmod = from_ufunc(np.fmod)
divmod = from_ufunc(np.divmod)
power = from_ufunc(np.power)
float_power = from_ufunc(np.float_power)
negative = from_ufunc(np.negative)
positive = from_ufunc(np.positive)
absolute = from_ufunc(np.absolute)
fabs = from_ufunc(np.fabs)
sign = from_ufunc(np.sign)
conjugate = from_ufunc(np.conjugate)
reciprocal = from_ufunc(np.reciprocal)
square = from_ufunc(np.square)
sqrt = from_ufunc(np.sqrt)
cbrt = from_ufunc(np.cbrt)
gcd = from_ufunc(np.gcd)
lcm = from_ufunc(np.lcm)
hypot = from_ufunc(np.hypot)
heaviside = from_ufunc(np.heaviside)
maximum = from_ufunc(np.maximum)
minimum = from_ufunc(np.minimum)
fmax = from_ufunc(np.fmax)
fmin = from_ufunc(np.fmin)

floor = from_ufunc(np.floor)
ceil = from_ufunc(np.ceil)
trunc = from_ufunc(np.trunc)
rint = from_ufunc(np.rint)
modf = from_ufunc(np.modf)
frexp = from_ufunc(np.frexp)
ldexp = from_ufunc(np.ldexp)
copysign = from_ufunc(np.copysign)
nextafter = from_ufunc(np.nextafter)
spacing = from_ufunc(np.spacing)

exp = from_ufunc(np.exp)
exp2 = from_ufunc(np.exp2)
expm1 = from_ufunc(np.expm1)
log = from_ufunc(np.log)
log2 = from_ufunc(np.log2)
log10 = from_ufunc(np.log10)
log1p = from_ufunc(np.log1p)
logaddexp = from_ufunc(np.logaddexp)
logaddexp2 = from_ufunc(np.logaddexp2)

sin = from_ufunc(np.sin)
cos = from_ufunc(np.cos)
tan = from_ufunc(np.tan)
arcsin = from_ufunc(np.arcsin)
arccos = from_ufunc(np.arccos)
arctan = from_ufunc(np.arctan)
arctan2 = from_ufunc(np.arctan2)
sinh = from_ufunc(np.sinh)
cosh = from_ufunc(np.cosh)
tanh = from_ufunc(np.tanh)
arcsinh = from_ufunc(np.arcsinh)
arccosh = from_ufunc(np.arccosh)
arctanh = from_ufunc(np.arctanh)
deg2rad = from_ufunc(np.deg2rad)
rad2deg = from_ufunc(np.rad2deg)
radians = from_ufunc(np.radians)
degrees = from_ufunc(np.degrees)

equal = from_ufunc(np.equal)
not_equal = from_ufunc(np.not_equal)
less = from_ufunc(np.less)
less_equal = from_ufunc(np.less_equal)
greater = from_ufunc(np.greater)
greater_equal = from_ufunc(np.greater_equal)
isfinite = from_ufunc(np.isfinite)
isinf = from_ufunc(np.isinf)
isnan = from_ufunc(np.isnan)
signbit = from_ufunc(np.signbit)

logical_and = from_ufunc(np.logical_and)
logical_or = from_ufunc(np.logical_or)
logical_xor = from_ufunc(np.logical_xor)
logical_not = from_ufunc(np.logical_not)
bitwise_and = from_ufunc(np.bitwise_and)
bitwise_or = from_ufunc(np.bitwise_or)
bitwise_xor = from_ufunc(np.bitwise_xor)
invert = from_ufunc(np.invert)
left_shift = from_ufunc(np.left_shift)
right_shift = from_ufunc(np.right_shift)
bitwise_count = from_ufunc(np.bitwise_count)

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
