// shunter.NO_INDEX: the index of a place that topk could not fill.

#define NO_INDEX (-(CAST(i64, 1) << 31))
