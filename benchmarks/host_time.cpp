// Stands in for every function of a GPU's driver.
extern "C" int do_nothing() { return 0; }
