"""The hot path: reads the clock and adds to sums. It knows no exporter and no framework.

The *recorder* (`native`) keeps the sums, and the `ledger` holds them by their labels. The
`governor` decides which steps get a closer look within the budget.

A step that ends its scope's countdown is *due*, and may be *detailed* or *traced*. Any other is
*plain*: no Python of the core's runs for it. docs/design.md follows a step from start to end.
"""
