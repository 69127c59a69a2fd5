"""Shunter's HTTP service and command line. The whole package is private: its interface is HTTP and `shunter`."""
