"""How processes start, and how messages and arrays travel between them."""
