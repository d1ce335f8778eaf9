"""Speed and memory beside real peers. Run `python -m benchmarks --help`."""
