"""Matrix products as a schedule, a format, an epilogue and a main loop, and the choice among them."""
