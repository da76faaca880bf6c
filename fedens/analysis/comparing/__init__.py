"""Comparing strategies on paired seeds, after equal tuning.

What to run:  compare → variants
Tuning:       tune → space, trial
Running:      runs, processes, identity
The record:   entries → statistics, comparison; tables shows it
"""
