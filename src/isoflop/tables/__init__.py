"""Reads anyone's table of runs into the fields that the fitter needs, such as `params`, `tokens` and `loss`.

`read` goes through the stages: formats -> filters -> columns -> rows -> units.
"""
