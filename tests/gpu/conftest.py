from support.gpu import adapter  # noqa: F401
