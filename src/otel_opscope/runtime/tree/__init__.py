"""Makes many processes one instance: each *member* hands its numbers to a *hub*, which exports.

The hub is usually the launcher, `opscope run`, so rendering metrics takes nothing from the server.
Members hand over totals, not changes, so a lost or repeated message can neither double a counter
nor lower it. One that is killed loses only what it did since its last handover, and that is counted
as a drop. For one that answers late, its last totals are used.
"""
