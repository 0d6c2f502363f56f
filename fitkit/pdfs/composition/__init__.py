"""The formulae of sums, products and projections. `fitkit.pdfs.pdf` derives the public classes from them."""
