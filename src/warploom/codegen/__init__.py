"""From thread IR to C++, and from C++ to machine code."""
