"""How each kind of hardware overlaps loads and products: a main loop to a file, with its tilings."""
