"""What the benchmarks share: options, CSV files, models, data and peers."""
