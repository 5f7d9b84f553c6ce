"""Carries a study to its end: plan, begin, one round loop for every launcher, conclude."""
