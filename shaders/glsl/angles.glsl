// sin, cos and atan2, in the manner of math.glsl. GLSL's own promise 11 bits, and nothing far from 0.

#define QUARTER_PI K(0.7853981633974483)

// 1 / (2 pi) in binary: a word before the point, and as many after it as the largest T needs.
const u64 TURNS_OF_A_RADIAN[] = {
    0x0000000000000000ul, 0x28be60db9391054aul, 0x7f09d5f47d4d3770ul, 0x36d8a5664f10e410ul, 0x7f9458eaf7aef158ul,
#if WIDE
    0x6dc91b8e909374b8ul, 0x01924bba82746487ul, 0x3f877ac72c4a69cful, 0xba208d7d4baed121ul, 0x3a671c09ad17df90ul,
    0x4e64758e60d4ce7dul, 0x272117e2ef7e4a0eul, 0xc7fe25fff7816603ul, 0xfbcbc462d6829b47ul, 0xdb4d9fb3c9f2c26dul,
    0xd3d18fd9a797fa8bul, 0x5d49eeb1faf97c5eul, 0xcf41ce7de294a4baul, 0x9afed7ec47e35742ul, 0x1580cc11bf1edaeaul,
#endif
};

// 64 bits of it, after so many from the start of the table.
u64 turn_bits(int skipped) {
  int word = skipped >> 6, shift = skipped & 63;
  return TURNS_OF_A_RADIAN[word] << shift | TURNS_OF_A_RADIAN[word + 1] >> 1 >> (63 - shift);
}

u64 high_product(u64 a, u64 b) {
  const u64 LOW = 0xfffffffful;
  u64 first = (a >> 32) * (b & LOW) + ((a & LOW) * (b & LOW) >> 32), second = (a & LOW) * (b >> 32) + (first & LOW);
  return (a >> 32) * (b >> 32) + (first >> 32) + (second >> 32);
}

// |x| less the nearest number of quarter turns, by Payne and Hanek's reduction: x is an integer times a power of two,
// so the first bits of 1 / (2 pi) give only whole turns, and the next give the fraction of a turn in 128 bits.
T reduced_angle(T x, out int quarters) {
  quarters = 0;
  if (size_bits(x) <= raw_bits(QUARTER_PI)) return of_raw_bits(size_bits(x));
  int exponent;
  u64 m = whole_significand(x, exponent);
  int skipped = 64 + exponent - FRACTION_BITS;
  u64 middle = turn_bits(skipped + 64), high = m * turn_bits(skipped) + high_product(m, middle), low = m * middle;
#if WIDE
  u64 carried = high_product(m, turn_bits(skipped + 128));
  low += carried;
  if (low < carried) high += 1ul;
#endif
  quarters = int((high + (1ul << 61)) >> 62);
  high -= u64(quarters) << 62;
  bool is_short = high >> 63 != 0ul;
  precise T turns = T(is_short ? ~high : high) + T(is_short ? ~low : low) * power_of_two(-64);
  return turns * ((is_short ? K(-8.0) : K(8.0)) * QUARTER_PI * power_of_two(-64));
}

// sin(|x| + quarters pi / 2), by the Taylor series of sin or cos.
T turned_sine(T x, int quarters) {
  int more;
  T r = reduced_angle(x, more), square = r * r, series = K(1.0);
  quarters += more;
  bool is_cosine = (quarters & 1) != 0;
  UNROLL for (int n = WIDE != 0 ? 16 : 10; n > 0; n -= 2) {
    series = fma(series, square * (is_cosine ? K(-1.0) / T(n * (n - 1)) : K(-1.0) / T(n * (n + 1))), K(1.0));
  }
  T result = is_cosine ? series : r * series;
  return size_bits(x) >= INFINITE_BITS ? of_raw_bits(NAN_BITS) : (quarters & 2) != 0 ? -result : result;
}

T accurate_sin(T x) { return is_negligible(x) ? x : turned_sine(x, sign_bit(x) != 0 ? 2 : 0); }
T accurate_cos(T x) { return turned_sine(x, 1); }

// The Taylor series is for a tangent of at most tan(pi / 8); turning and mirroring give the other angles.
T atan2(T y, T x) {
  Bits least = min(size_bits(y), size_bits(x)), most = max(size_bits(y), size_bits(x));
  T tangent = least == 0 ? K(0.0) : least == most ? K(1.0) : quotient(of_raw_bits(least), of_raw_bits(most));
  bool is_turned = tangent > K(0.41421356237309503);
  T t = is_turned ? (tangent - K(1.0)) / (tangent + K(1.0)) : tangent, series = K(0.0);
  UNROLL for (int n = WIDE != 0 ? 41 : 19; n > 0; n -= 2) series = fma(series, -t * t, K(1.0) / T(n));
  precise T angle = t * series + (is_turned ? QUARTER_PI : K(0.0));
  if (size_bits(y) > size_bits(x)) angle = K(2.0) * QUARTER_PI - angle;
  if (sign_bit(x) != 0) angle = K(4.0) * QUARTER_PI - angle;
  return most > INFINITE_BITS ? of_raw_bits(NAN_BITS) : copysign(angle, y);
}

#define sin accurate_sin
#define cos accurate_cos
