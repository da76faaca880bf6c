"""Vector fields, their flows, the classifiers built on them, and plain baselines."""
