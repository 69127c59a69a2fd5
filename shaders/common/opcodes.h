// The ops that this build has, for floats and for integers: a bit for each opcode, in two words.
// A compiler drops the others before it spends any time on them.

constant FLOAT_OPCODES_0 = -1;
constant FLOAT_OPCODES_1 = -1;
constant INTEGER_OPCODES_0 = -1;
constant INTEGER_OPCODES_1 = -1;

#define HAS_FLOAT_OP(n) ((((n) < 32 ? FLOAT_OPCODES_0 : FLOAT_OPCODES_1) >> ((n) & 31) & 1) != 0)
#define HAS_INTEGER_OP(n) ((((n) < 32 ? INTEGER_OPCODES_0 : INTEGER_OPCODES_1) >> ((n) & 31) & 1) != 0)
