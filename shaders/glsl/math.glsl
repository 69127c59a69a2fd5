// Functions of T that are good to a few units in the last place. GLSL's own are loose, undefined at the edges, or
// missing for double. A device may flush subnormals or assume that there is no NaN, so special values are told by
// their bits; and it may reorder arithmetic, so what depends on the order is `precise`.

#if WIDE
#define Bits i64
#define raw_bits bits_of_f64
#define of_raw_bits f64_of_bits
#define FRACTION_BITS 52
#define BIAS 1023
#define OVERFLOWING K(750.0)  // exp of this is infinite, and of its negative 0
// ln 2 in two parts, the first short enough that its product with an exponent is exact.
#define LN2_HIGH K(0.6931471803691238)
#define LN2_LOW K(1.9082149292705877e-10)
#else
#define Bits i32
#define raw_bits bits_of_f32
#define of_raw_bits f32_of_bits
#define FRACTION_BITS 23
#define BIAS 127
#define OVERFLOWING K(105.0)
#define LN2_HIGH K(0.693145751953125)
#define LN2_LOW K(1.4286068203094173e-6)
#endif

// Lowest power first. The first two are Taylor series, and the others Chebyshev fits.
#if WIDE
const T EXP_TERMS[] = {K(1.0), K(0.5), K(0.16666666666666666), K(0.041666666666666664), K(0.008333333333333333),
    K(0.001388888888888889), K(0.0001984126984126984), K(2.48015873015873e-05), K(2.7557319223985893e-06),
    K(2.755731922398589e-07), K(2.505210838544172e-08), K(2.08767569878681e-09), K(1.6059043836821613e-10)};
const T ATANH_TERMS[] = {K(0.3333333333333333), K(0.2), K(0.14285714285714285), K(0.1111111111111111),
    K(0.09090909090909091), K(0.07692307692307693), K(0.06666666666666667), K(0.058823529411764705),
    K(0.05263157894736842), K(0.047619047619047616), K(0.043478260869565216)};
const T ERF_TERMS[] = {K(1.1283791670955126), K(-0.37612638903183543), K(0.11283791670945006), K(-0.02686617064323777),
    K(0.0052239776071164225), K(-0.0008548325975389692), K(0.00012055294904839707), K(-1.492473690741966e-05),
    K(1.6447424703317362e-06), K(-1.6208483801871705e-07), K(1.3720064546777686e-08), K(-7.795898827002142e-10)};
const T ERFC_TERMS[] = {K(1.0740069070883398), K(-0.8833944531698836), K(0.5902283571041004), K(-0.310467261900572),
    K(0.11952776128737878), K(-0.026827234624344994), K(-0.0012124166292921468), K(0.003034061999282331),
    K(-0.0005483096668776193), K(-0.0002767778300329349), K(0.00010756131628489703), K(3.0398071390369408e-05),
    K(-1.7469854892284416e-05), K(-4.7488652603218795e-06), K(2.7635339014071674e-06), K(9.979105167100106e-07),
    K(-4.0496071705616136e-07), K(-2.3168958345625237e-07), K(4.32184430527135e-08), K(4.836803167878576e-08),
    K(2.916099716518333e-10), K(-6.7498139323125015e-09), K(-9.576375619782422e-10), K(2.5091163593556667e-10)};
#else
const T EXP_TERMS[] = {K(1.0), K(0.5), K(0.166666667), K(0.0416666667), K(0.00833333333), K(0.00138888889),
    K(0.000198412698)};
const T ATANH_TERMS[] = {K(0.333333333), K(0.2), K(0.142857143), K(0.111111111), K(0.0909090909)};
const T ERF_TERMS[] = {K(1.12837917), K(-0.376126267), K(0.112835947), K(-0.026854212), K(0.00518908742),
    K(-0.000801686429), K(7.87587506e-05)};
const T ERFC_TERMS[] = {K(1.07400692), K(-0.883394396), K(0.59022762), K(-0.310468627), K(0.119536643),
    K(-0.0268173772), K(-0.00125068477), K(0.00300257557), K(-0.000476577292), K(-0.000229044345), K(4.92253393e-05)};
#endif

#define POLYNOMIAL(result, terms, x) \
  T result = terms[terms.length() - 1]; \
  UNROLL for (int i = terms.length() - 2; i >= 0; --i) result = fma(result, x, terms[i]);

#define SMALLEST_NORMAL_BITS (Bits(1) << FRACTION_BITS)
#define ONE_BITS (Bits(BIAS) << FRACTION_BITS)
#define INFINITE_BITS (Bits(2 * BIAS + 1) << FRACTION_BITS)
#define NAN_BITS (INFINITE_BITS | SMALLEST_NORMAL_BITS >> 1)
#define UNSIGNED_BITS (INFINITE_BITS | (SMALLEST_NORMAL_BITS - 1))

Bits size_bits(T x) { return raw_bits(x) & UNSIGNED_BITS; }
Bits sign_bit(T x) { return raw_bits(x) & ~UNSIGNED_BITS; }
bool is_nan(T x) { return size_bits(x) > INFINITE_BITS; }
T power_of_two(int n) { return of_raw_bits(Bits(n + BIAS) << FRACTION_BITS); }

// x 2^n for an x near 1. In two steps, so that overflow and subnormals come out right.
T scaled(T x, int n) {
  n = clamp(n, 4 - 2 * BIAS, 2 * BIAS - 4);
  precise T result = x * power_of_two(n >> 1) * power_of_two(n - (n >> 1));
  return result;
}

// The m from 1 to 2 for which |x| = m 2^exponent, if x is finite and not 0.
T significand(T x, out int exponent) {
  Bits bits = size_bits(x);
  exponent = -BIAS;
  if (bits < SMALLEST_NORMAL_BITS) {
    bits = raw_bits(T(bits));
    exponent -= BIAS + FRACTION_BITS - 1;
  }
  exponent += int(bits >> FRACTION_BITS);
  return of_raw_bits((bits & (SMALLEST_NORMAL_BITS - 1)) | ONE_BITS);
}

// What rounding took from a product. By halves, as Dekker did, since fma need not be fused.
T product_error(T a, T b, T product) {
  Bits upper = Bits(-1) << (FRACTION_BITS / 2 + 1);
  T a_high = of_raw_bits(raw_bits(a) & upper), b_high = of_raw_bits(raw_bits(b) & upper);
  precise T a_low = a - a_high, b_low = b - b_high;
  precise T error = a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low;
  return error;
}

// a - b c, where that is nearly 0.
T residual(T a, T b, T c) {
  precise T product = b * c;
  precise T result = a - product - product_error(b, c, product);
  return result;
}

// A device's own division is often a product with a reciprocal: 6 / 3 is not 2, and a huge divisor gives 0.
T quotient(T a, T b) {
  int a_exponent, b_exponent;
  T over = significand(a, a_exponent), under = significand(b, b_exponent);
  precise T reciprocal = K(1.0) / under, rough = over * reciprocal;
  precise T refined = rough + residual(over, rough, under) * reciprocal;
  Bits a_size = size_bits(a), b_size = size_bits(b), size = raw_bits(scaled(refined, a_exponent - b_exponent));
  bool vanishes = a_size == 0 || b_size == INFINITE_BITS, explodes = b_size == 0 || a_size == INFINITE_BITS;
  if (vanishes) size = Bits(0);
  if (explodes) size = INFINITE_BITS;
  if ((vanishes && explodes) || is_nan(a) || is_nan(b)) size = NAN_BITS;
  return of_raw_bits(size | (sign_bit(a) ^ sign_bit(b)));
}

T accurate_sqrt(T x) {
  int exponent;
  T m = significand(x, exponent);
  if ((exponent & 1) != 0) m += m;
  precise T rough = sqrt(m);
  precise T root = (rough + residual(m, rough, rough) / (rough + rough)) * power_of_two(exponent >> 1);
  if (size_bits(x) == 0 || raw_bits(x) >= INFINITE_BITS) return x;
  return sign_bit(x) != 0 ? of_raw_bits(NAN_BITS) : root;
}

// exp(x + correction) is 2^n (1 + the result).
T reduced_expm1(T x, T correction, out int n) {
  T steps = floor(x * K(1.4426950408889634) + K(0.5));
  n = int(steps);
  precise T r = x - steps * LN2_HIGH + (correction - steps * LN2_LOW);
  POLYNOMIAL(slope, EXP_TERMS, r)
  return slope * r;
}

T corrected_exp(T x, T correction) {
  int n;
  precise T near_one = K(1.0) + reduced_expm1(x, correction, n);
  T result = scaled(near_one, n);
  if (size_bits(x) > raw_bits(OVERFLOWING)) result = of_raw_bits(sign_bit(x) != 0 ? Bits(0) : INFINITE_BITS);
  return is_nan(x) ? x : result;
}

T accurate_exp(T x) { return corrected_exp(x, K(0.0)); }

// ln |x| for a finite x that is not 0, and what rounding took from it.
// With x = m 2^e and m from sqrt(1/2) to sqrt(2), ln m = 2 atanh((m - 1) / (m + 1)).
T extended_log(T x, out T error) {
  int exponent;
  T m = significand(x, exponent);
  if (m > K(1.4142135623730951)) {
    m *= K(0.5);
    exponent += 1;
  }
  precise T over = m - K(1.0), under = m + K(1.0), under_error = m - (under - K(1.0));
  precise T reciprocal = K(1.0) / under, s = over * reciprocal;
  precise T s_error = (residual(over, s, under) - s * under_error) * reciprocal;
  T square = s * s;
  POLYNOMIAL(series, ATANH_TERMS, square)
  precise T whole = T(exponent) * LN2_HIGH, head = whole + (s + s);
  precise T tail = whole - head + (s + s) + (K(2.0) * (s_error + s * square * series) + T(exponent) * LN2_LOW);
  precise T sum = head + tail, lost = head - sum + tail;
  error = lost;
  return sum;
}

T accurate_log(T x) {
  T error, result = extended_log(x, error);
  if (size_bits(x) == 0) return of_raw_bits(INFINITE_BITS | ~UNSIGNED_BITS);
  if (sign_bit(x) != 0) return of_raw_bits(NAN_BITS);
  return raw_bits(x) >= INFINITE_BITS ? x : result;
}

T accurate_pow(T x, T y) {
  Bits x_size = size_bits(x), y_size = size_bits(y);
  if (y_size == 0 || raw_bits(x) == ONE_BITS) return K(1.0);
  if (is_nan(x) || is_nan(y)) return of_raw_bits(NAN_BITS);
  int fraction_bits = BIAS + FRACTION_BITS - int(y_size >> FRACTION_BITS);
  Bits unit = Bits(1) << clamp(fraction_bits, 0, FRACTION_BITS);
  bool whole = y_size >= ONE_BITS && (y_size & (unit - 1)) == 0;
  bool odd = whole && fraction_bits >= 0 && ((y_size | SMALLEST_NORMAL_BITS) & unit) != 0;
  Bits size;
  if (x_size == ONE_BITS && whole) {
    size = ONE_BITS;
  } else if (x_size == 0 || x_size == INFINITE_BITS || y_size == INFINITE_BITS) {
    size = (x_size > ONE_BITS) == (sign_bit(y) == 0) ? INFINITE_BITS : Bits(0);
  } else if (sign_bit(x) != 0 && !whole) {
    size = NAN_BITS;
  } else {
    // The product can be in the hundreds, and its absolute error is the result's relative one.
    T error, logarithm = extended_log(x, error);
    precise T product = y * logarithm;
    size = raw_bits(corrected_exp(product, product_error(y, logarithm, product) + y * error));
  }
  return of_raw_bits(odd ? size | sign_bit(x) : size);
}

// |x|, or the limit if that is less.
T size_up_to(T x, T limit) { return size_bits(x) < raw_bits(limit) ? of_raw_bits(size_bits(x)) : limit; }

// By a choice, and not by joining one's sign to the other's bits, which lavapipe 22 gets wrong in some programs.
T copysign(T of_size, T of_sign) {
  Bits size = size_bits(of_size);
  return of_raw_bits(sign_bit(of_sign) != 0 ? size | ~UNSIGNED_BITS : size);
}

T odd_function(T x, T of_size) { return is_nan(x) ? x : copysign(of_size, x); }

// Whether x + x^2 rounds to x.
bool is_negligible(T x) { return size_bits(x) < raw_bits(power_of_two(-FRACTION_BITS - 2)); }

// For an x whose exp is a normal number.
T modest_expm1(T x) {
  int n;
  T near_zero = reduced_expm1(x, K(0.0), n);
  precise T result = power_of_two(n) * near_zero + (power_of_two(n) - K(1.0));
  return result;
}

T expm1(T x) {
  if (is_negligible(x)) return x;
  return size_bits(x) < raw_bits(K(40.0)) ? modest_expm1(x) : accurate_exp(x) - K(1.0);
}

T log1p(T x) {
  precise T sum = K(1.0) + x, lost = x - (sum - K(1.0));
  T logarithm = accurate_log(sum);
  if (is_negligible(x)) return x;
  return size_bits(x) < ONE_BITS ? logarithm + lost / sum : logarithm;
}

T accurate_tanh(T x) {
  T grown = modest_expm1(K(2.0) * size_up_to(x, K(20.0)));
  return odd_function(x, grown > power_of_two(FRACTION_BITS + 2) ? K(1.0) : min(grown / (grown + K(2.0)), K(1.0)));
}

// ERFC_TERMS give erfc(x) exp(x^2) (x + 3) in powers of (x - 3) / (x + 3).
T erfc_of_size(T x) {
  T size = size_up_to(x, K(30.0)), reciprocal = K(1.0) / (size + K(3.0)), u = (size - K(3.0)) * reciprocal;
  POLYNOMIAL(fit, ERFC_TERMS, u)
  precise T square = size * size;
  return corrected_exp(-square, -product_error(size, size, square)) * (fit * reciprocal);
}

T erfc(T x) {
  T tail = erfc_of_size(x);
  return is_nan(x) ? x : sign_bit(x) != 0 ? K(2.0) - tail : tail;
}

// ERF_TERMS give erf(x) / x in powers of x^2, up to 1.
T erf(T x) {
  T square = x * x;
  POLYNOMIAL(fit, ERF_TERMS, square)
  return odd_function(x, size_bits(x) < ONE_BITS ? x * fit : K(1.0) - erfc_of_size(x));
}

// The m for which |x| = m 2^(exponent - FRACTION_BITS), with its highest bit at FRACTION_BITS.
u64 whole_significand(T x, out int exponent) {
  return u64((raw_bits(significand(x, exponent)) & (SMALLEST_NORMAL_BITS - 1)) | SMALLEST_NORMAL_BITS);
}

// a b mod m, where m is a whole significand and a and b have no more bits.
u64 product_modulo(u64 a, u64 b, u64 m) {
#if WIDE
  // Floats give the quotient to within a few units. So the rest is small, and right although both products wrap.
  u64 nearly = u64(T(a) * T(b) / T(m));
  return (a * b - (nearly - 256ul) * m) % m;
#else
  return a * b % m;
#endif
}

// Exact. With a = m 2^d and b = n in some unit, it is m (2^d mod n) mod n; and the power is taken by squaring.
T fmod(T a, T b) {
  const int SQUARINGS = WIDE != 0 ? 6 : 4;  // which leave a first power that is below n
  int a_exponent, b_exponent;
  u64 m = whole_significand(a, a_exponent), n = whole_significand(b, b_exponent);
  int d = max(a_exponent - b_exponent, 0);
  u64 factor = 1ul << (d >> SQUARINGS);
  UNROLL for (int bit = SQUARINGS - 1; bit >= 0; --bit) {
    factor = product_modulo(factor, factor, n) << (d >> bit & 1);
    if (factor >= n) factor -= n;
  }
  T rest = scaled(T(product_modulo(m, factor, n)) * power_of_two(-FRACTION_BITS), b_exponent);
  if (size_bits(a) >= INFINITE_BITS || size_bits(b) == 0 || is_nan(b)) return of_raw_bits(NAN_BITS);
  return size_bits(a) < size_bits(b) ? a : copysign(rest, a);
}

// lavapipe's roundEven takes some halves of float64 to the odd number.
T rint(T x) {
  T whole = floor(abs(x)), rest = abs(x) - whole;
  bool goes_up = rest > K(0.5) || (rest == K(0.5) && floor(whole * K(0.5)) * K(2.0) != whole);
  return copysign(goes_up ? whole + K(1.0) : whole, x);
}

#define sqrt accurate_sqrt
#define exp accurate_exp
#define log accurate_log
#define pow accurate_pow
#define tanh accurate_tanh
