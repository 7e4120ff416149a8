"""ipex-llm's timer."""

from nybble.compat.ipex_llm.utils.benchmark_util import BenchmarkWrapper

__all__ = ["BenchmarkWrapper"]
