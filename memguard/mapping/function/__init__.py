"""Find what a function reads and changes, and so whether it is pure.

`inspection.inspect` reads it before any call, and gives its `Traits`. Trial calls add to those, and
`policy.policy_for` decides from them. The words for each reason are in `core/process/reasons.py`.
"""
