"""Names the cause of a slowdown: the verdict that leads `opscope why` and `opscope diff`.

`pace` defines what slower means. `verdict` divides the extra time of one profile over another among
the causes that `host` and `steps` have evidence of, and `queue` adds requests' waits. For `why`,
`timeline` chooses the two parts of a process's history to compare.

Known limits:

- A slowdown that is older than the history is the usual pace.
- A tree's processes are added up, which waters down a fault in one worker of many.
- Without bricks on the device's clock, a slower GPU is `unknown`.
- A slow hook counts as the module that it is on.
- A slow streamer is hidden for as long as another request's step is open.
- Steps at once are a mean over the window, so short bursts of them can pass for contention.
- Incidents with only a few healthy seconds between them have the start of the first.
"""
