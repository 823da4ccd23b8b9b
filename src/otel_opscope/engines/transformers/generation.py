"""Counts one call of transformers' `generate` as steps and exact tokens.

Every decoding loop asks its stopping criteria once it has chosen tokens. So a step runs from a
forward's start to that question, and the answers say which sequences are still being written.

The prompt counts once, without padding or a prefix that is in the cache. Rejected drafts and
discarded beams do not count, so beam search has its output only when it ends.

On a GPU we wait for the answers only where transformers is about to. Where it runs ahead, as with a
compiled model, we wait for the first token and at the end, and copy the rest back meanwhile.
"""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from torch import Tensor, nn, stack

from otel_opscope.engines.interface import (
    Step,
    StepCounter,
    StepLoop,
    add_upkeep,
    current_loop,
    end_abandoned,
    host_now,
    now,
    open_request,
    open_step,
)
from otel_opscope.engines.torch.compilation import is_compiled
from otel_opscope.engines.torch.config_checks import generation_config
from otel_opscope.engines.torch.cuda.readback import Readback, read_back
from otel_opscope.engines.torch.forwards import cache_in, cached_length, logit_rows
from otel_opscope.engines.torch.own_generate import (
    Ending,
    OwnGenerate,
    running_generate,
    token_rows,
)
from otel_opscope.engines.torch.passes import InstrumentedModel, Pass, running_pass
from otel_opscope.engines.torch.tensors import tensors_in
from otel_opscope.ops.step_cost import Work, causal_work

_READ_EVERY_NS = 1_000_000_000


class Generation(StepLoop):
    """Follows one call of `generate`, from its prompt to what it returns.

    Its code runs once a request, and so is cold. The common path makes few calls.
    """

    instrumented: InstrumentedModel
    plain_steps: StepCounter | None
    plain_step: Step | None
    host: Pass | None = None
    """The pass of a model whose own forward called `generate`. We then make no steps."""
    ignores_calls = False
    _own: OwnGenerate | None = None
    _pass: Pass | None = None
    _config: Any = None
    _on_host: bool | None = None
    _searches_beams = _drafts = _is_model_compiled = _compiled = _has_chosen = False
    _prompt_width = _read_ns = _rows = _unread_width = 0
    _is_assisted = _is_nested = _has_cost = False
    _columns = _logit_rows = 0
    """What the forwards of a watched step have been given."""
    _lengths: Any = MappingProxyType({})
    """By row, the prompts' lengths of the sequences still being written."""
    _uncounted: tuple[tuple[int, Tensor], ...] = ()
    """For each step whose tokens are yet to count: how many it chose, and which rows were done."""
    _mask_counts: Tensor | None = None
    _sent: Readback | None = None
    """The first few uncounted answers, on their way from a GPU."""

    def __init__(
        self, instrumented: InstrumentedModel, model: Any, given: Mapping[str, Any]
    ) -> None:
        """`given` is the keywords of the call."""
        is_encoded = given.get("encoder_outputs") is not None  # so its prompt has been counted
        self.instrumented, self.model, self._is_counted = instrumented, model, is_encoded
        self._is_assisted = given.get("assistant_model") is not None
        self.plain_steps = self.decode_steps = self.plain_step = self.criteria = self.padding = None
        if outer_loop := current_loop.get():
            self._is_nested = outer_loop.model is model
        elif (
            (own := running_generate.get()) and own.request and own.model.name == instrumented.name
        ):
            self._own, self.holds_output = own, own.holds_output
        self.mark_ns = now()
        self._outer_step = outer = open_step()
        running = outer and running_pass()
        if running and running.instrumented.includes(instrumented, model):
            self.host, self.ignores_calls, running.has_cost = running, True, False
            if running.instrumented is instrumented:
                self._pass, self._is_counted = running, is_encoded or running.counts_prompt

    def prepare(self, config: Any, width: int, prompt: Any, given: Mapping[str, Any]) -> None:
        """Reads the generation's settings and its prompt.

        `prompt` is as the caller gave it; `given` is repeated for each beam or sample.
        """
        beams, shape, mask = config.num_beams or 1, prompt.shape, given.get("attention_mask")
        self._copies = copies = max(beams, config.num_return_sequences or 1)
        self._config, self._prompt_width, self.width = config, width, width
        self._searches_beams, self._drafts = beams > 1, config.is_assistant
        self._has_encoder = has_encoder = self.model.config.is_encoder_decoder
        rows, on_host = shape[0] * copies, prompt.is_cpu
        past = 0 if has_encoder else cached_length(cache_in(given)) or 0
        is_text = not prompt.dtype.is_floating_point or given.get("inputs_embeds") is not None
        if is_text and mask is not None and isinstance(mask, Tensor) and mask.dim() == 2:
            self._unread_width = max(0, mask.shape[1] - past)
            if mask.is_cpu:
                lengths = mask.count_nonzero(1).tolist()
                self._note_prompt(
                    lengths, mask[:, past:].count_nonzero(1).tolist() if past else lengths
                )
            else:  # not until the first token, which the host waits for
                self._lengths, on_host = dict.fromkeys(range(rows), 0), False
                self._mask_counts = stack([mask.count_nonzero(1), mask[:, past:].count_nonzero(1)])
        else:  # a mask of all ones is dropped, and it may be longer than the new input
            length = max(shape[1], getattr(config, "_mask_length", 0)) if is_text else 0
            self._unread_width = unread = max(0, length - past)
            if rows == 1 and not (has_encoder or self._is_counted):
                self._lengths, self.prompts = {0: length}, length
                self.unread_prompt, self.padding = unread, 0
            else:
                self._note_prompt([length] * rows, [unread] * rows)
        self.is_one_row, self._rows = rows == 1, rows
        self._is_assisted |= bool(config.prompt_lookup_num_tokens or config.assistant_early_exit)
        self._has_cost = config.guidance_scale in (None, 1)  # guidance runs a second prompt
        is_regular = config.use_cache is not False and not (self._is_assisted or self._drafts)
        if on_host and is_regular and not (self.host or beams > 1):
            prefills, self.decode_steps = self.instrumented.generation_steps
            self.plain_steps = None if self.holds_output else prefills  # to see its first token
            self.keeps_all_logits = not given.get("logits_to_keep")
            self.costs = self.instrumented.learner.costs if self._has_cost else None

    def enter(self, module: nn.Module, args: Any, kwargs: Any, in_dynamo: bool) -> None:
        """Opens a step for a forward. An encoder, a prompt's chunks, or guidance share one step."""
        if self.plain_steps and not self.plain_step:
            self.plain_step = self.plain_steps.begin_plain(self.instrumented, now())
        if self.plain_step:
            return
        self.ignores_calls = True
        if not self.is_decoding or self._on_host is None:
            first = next(tensors_in((args, kwargs)), None)
            self._on_host, self._is_model_compiled = (
                first is None or first.is_cpu,
                is_compiled(module),
            )
        self._compiled = compiled = bool(in_dynamo or self._is_model_compiled)
        if self._has_chosen:
            self._end_pass()
        text = kwargs.get("input_ids")
        if isinstance(text := kwargs.get("inputs_embeds") if text is None else text, Tensor):
            self._columns += text.shape[1]
            self._logit_rows += logit_rows(self._rows, text.shape[1], kwargs.get("logits_to_keep"))
        if self._pass and not self._pass.ended:
            self._pass.forward_again()
            return
        self._pass = Pass(self.instrumented)
        self._pass.is_whole_model = not (self._drafts and self._is_nested)
        token = generation_config.set(self._config)
        try:
            self._pass.begin(*self._shape(), self._on_host, compiled)
        finally:
            generation_config.reset(token)

    def leave(self, result: object) -> None:
        self.ignores_calls = False
        if self._pass and (self._pass.plan or self._pass.graphs or self._pass.device):
            self._pass.forward_returned(samples=self._config is not None, result=result)

    def fail(self, error: BaseException) -> None:
        self.ignores_calls = False
        if step := self.plain_step:
            _, step.sequences, step.context_tokens = self._shape()
        self._end_pass(error)

    def on_tokens_chosen(self, sequences: Tensor, done: Tensor) -> None:
        """Ends a step: the stopping criteria have seen these sequences, and said which are done."""
        since_ns, width = host_now(), sequences.shape[1]
        grown, self.width = width - self.width, width
        if (step := self.plain_step) is None:
            self._end_watched_step(grown, done, since_ns)
            return
        rows, self.plain_step, self.mark_ns = len(self._lengths), None, now()
        context_tokens = self.prompts + self.written * rows
        if costs := self.costs:
            columns = 1 if self.is_decoding else self._unread_width
            logits = self._rows * (columns if self.keeps_all_logits else 1)
            costs.charge(step, self._work(columns, self.written, logits))
        self.written += grown
        if not self.is_one_row and True in (stops := done.tolist()):
            self._drop_finished(stops)
        step.implied_input = (step.implied_input or 0) + self.unread_prompt
        step.implied_output = (step.implied_output or 0) + (
            0 if self.holds_output else grown * rows
        )
        if self.is_decoding:
            step.end(rows or None, context_tokens or None)
        else:
            self.is_decoding, self.plain_steps, self.unread_prompt = True, self.decode_steps, 0
            step.end(rows, context_tokens or None, padding_tokens=self.padding)
        add_upkeep(since_ns)

    def finish(self, result: object, error: BaseException | None) -> None:
        if step := self.plain_step:
            step.end(*self._shape()[1:], error=error)
        if self._pass is not None:
            try:
                if error is None and self._config is not None:
                    self._count_tokens()
            finally:
                self._end_pass(error)
        if (self._own or self._searches_beams) and error is None and not self._drafts:
            self._count_returned(token_rows(result) or [])
        if error is not None:
            end_abandoned(self._outer_step, error)

    def _note_prompt(self, lengths: list[int], unread: list[int]) -> None:
        if self._has_encoder:
            lengths = [length + self._prompt_width for length in lengths]
        self._lengths, self.prompts = dict(enumerate(lengths)), sum(lengths)
        if not self._is_counted:
            self.unread_prompt = sum(unread[:: self._copies])
            self.padding = self._unread_width * len(unread) - sum(unread)

    def _end_watched_step(self, grown: int, done: Tensor, since_ns: int) -> None:
        if self.host is None:
            if self._pass is None or self._pass.ended or self._has_chosen:
                if self._has_chosen:
                    self._end_pass()
                self._pass = Pass(self.instrumented)
                self._pass.begin_unseen(*self._shape(), self.mark_ns)
            self._pass.end_bricks()
        # There transformers keeps the device busy by reading `done` late, and so must we.
        on_host = done.is_cpu
        runs_ahead = not on_host and self.is_decoding and (done.is_mps or self._compiled)
        if not self.is_decoding:
            self._finish_prefill()
        self._note_work(grown)
        self._uncounted += ((grown, done),)
        self.is_decoding = self._has_chosen = True
        self.plain_steps = self.decode_steps if on_host else None
        if runs_ahead:
            self._count_tokens_late()
            return
        self._count_tokens(on_host)
        if not on_host:  # that was a wait which the host was about to make, so it is no overhead
            since_ns = host_now()
        self._end_pass()
        add_upkeep(since_ns)

    def _note_work(self, grown: int) -> None:
        columns, self._columns, logits, self._logit_rows = self._columns, 0, self._logit_rows, 0
        if self.host or not (self._pass and columns):
            return
        drafts = 0
        if self._is_assisted:
            drafts = max(0, columns - (1 if self.is_decoding else self._unread_width))
            self._pass.drafts = grown - 1, max(0, drafts - grown + 1)
        if self._has_cost:
            written = self.written + len(self._uncounted) + drafts
            self._pass.work = Work._make(self._work(columns, written, logits))

    def _work(self, columns: int, written: int, logits: int) -> tuple[int, ...]:
        """A step's `Work`. Finished rows go through the layers, but get no attention."""
        rows, window = len(self._lengths), self.instrumented.learner.costs.window
        if columns == 1 and not window:
            context = self.prompts + written * rows
            return self._rows, context, context, 0, 0, logits  # a `Work` takes a call to make
        lengths = [(length + written, columns) for length in self._lengths.values()]
        return causal_work(lengths, window, self._rows * columns, logits)

    def _shape(self) -> tuple[str, int | None, int | None]:
        """The next step's kind, sequences and context."""
        rows = len(self._lengths)
        context = self.prompts + (self.written + len(self._uncounted)) * rows
        kind = "draft" if self._drafts else "decode" if self.is_decoding else "prefill"
        return kind, rows or None, context or None

    def _finish_prefill(self) -> None:
        self._read_ns = now()
        if (counts := self._mask_counts) is not None:
            self._mask_counts = None
            self._note_prompt(*counts.tolist())
        if self.host is None and self._pass and self._pass.owns_step and (step := self._pass.step):
            _, step.sequences, step.context_tokens = self._shape()
            self._pass.padding_tokens = None if self._drafts else self.padding

    def _count_tokens_late(self) -> None:
        """Counts what the GPU has sent back, or asks it for more. It asks about once a second."""
        if self._sent:
            if (stops := self._sent.values()) is not None:
                self._count_tokens(copied=stops)
        elif (now_ns := now()) - self._read_ns > _READ_EVERY_NS:
            self._read_ns = now_ns
            self._sent = read_back(stack([done for _, done in self._uncounted]))
            if self._sent is None:
                self._count_tokens()

    def _count_tokens(self, on_host: bool = False, copied: list[list[bool]] | None = None) -> None:
        """Counts the tokens of the uncounted steps, or of the first few if `copied` has their
        answers.
        """
        answers, self._uncounted, self._sent, written = self._uncounted, (), None, 0
        if copied:
            answers, self._uncounted = answers[: len(copied)], answers[len(copied) :]
        for at, (grown, done) in enumerate(answers):
            self.written += grown
            if self._searches_beams:  # `done` is about candidates, and any beam may be dropped
                continue
            written += grown * len(self._lengths)
            if not (self.is_one_row and on_host):  # once a lone sequence stops, no step follows
                self._drop_finished(copied[at] if copied else done.tolist())
        if answers:
            self._credit(written)

    def _drop_finished(self, stops: list[bool]) -> None:
        for row, has_stopped in enumerate(stops):
            if has_stopped and row in self._lengths:
                self.prompts -= self._lengths.pop(row)

    def _credit(self, written: int) -> None:
        if self._pass and not self._drafts:  # the caller gets no drafts
            self._pass.add_tokens(self.unread_prompt, 0 if self.holds_output else written)
        if written and self.holds_output and (request := open_request()):
            request.first_token_ns = request.first_token_ns or now()
        self.unread_prompt = 0

    def _count_returned(self, rows: list[list[int]]) -> None:
        if self._config is None:
            return
        ends, padding = self._config._eos_token_tensor, self._config._pad_token_tensor
        ends = frozenset(() if ends is None else ends.flatten().tolist())
        ending = Ending(ends, int(padding) if ends and padding is not None else None)
        written = sum(ending.length_of(row[self._prompt_width :]) for row in rows)
        if self._own:
            prompts = [row[: self._prompt_width] for row in rows]
            self._own.add_generation(prompts, written, ending, self.holds_output)
        if self._searches_beams and not self.holds_output:
            self.instrumented.counted.add_output(written, len(rows))

    def _end_pass(self, error: BaseException | None = None) -> None:
        self._has_chosen = False
        if self._pass and self.host is None:
            self._pass.end(error)
        self.mark_ns = now()
