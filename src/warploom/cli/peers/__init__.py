"""Other libraries, as the benchmark calls them. Each file imports its library, so it is imported only when used."""
