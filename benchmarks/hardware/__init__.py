"""One report on a machine: whether its GPU is right, and how fast the GPU and the CPU are.

python -m benchmarks.hardware           # writes the report
python -m benchmarks.hardware.bundle    # packs it for a machine with no network
"""
