"""One wrapper's calls, and the compilations and fallbacks that they lead to."""
