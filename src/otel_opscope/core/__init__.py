"""The hot path: reads the clock and adds to sums. It knows no exporter and no framework.

The *recorder* (`native`) keeps the sums, and the `ledger` holds them by their labels. The
`governor` decides which steps get a closer look within the budget. The life of a step:

  1. An engine asks its `Model` once for a `StepCounter` for each kind of step.
  2. `begin` reads the clock and takes one from a countdown. The step that ends the countdown is
      *due*. Any other is *plain*: no Python of the core's runs for it, and it takes no lock.
  3. `plan` asks the governor for a due step's weight. Above 0 the step is *detailed*: the engine
      times its ops, and each counts that many times. They wait in the step's buffer.
  4. `end` moves the step and its bricks into the sums at once, and updates its requests.
  5. The governor sees the step only if it was due, slow or failed, or holds phases or device work.
      It sets the next countdown, and may have the step *traced*, which makes spans of it.
  6. A reader (`reading`) copies all the sums in one call, and so sees whole steps only.

A step's own work evicts our code from the processor's caches, so each line of Python that runs for
it takes about a microsecond. Timers never call an SDK, since one span takes as long as a hundred
timers: scrapes read the sums, and spans are made later, with their true times.
"""
