"""Searches for the fastest settings and confirms the winner."""

import statistics
from dataclasses import replace

from controlpanel.errors import Refused
from controlpanel.llama.search import noise
from controlpanel.llama.search.climb import Climb, Point
from controlpanel.node.jobs.job import Job
from controlpanel.node.jobs.measuring.context import prove_largest
from controlpanel.node.jobs.measuring.trials import Entrant, Trials
from controlpanel.protocol import Goal, TuneResult, TuneSpec
from controlpanel.protocol.measuring import MOST_TRIALS

BASELINE = 0
LEAST_ROUNDS, MOST_ROUNDS = 3, 6
MOST_FINALISTS, CLOSE = 2, 0.85


def tune(spec: TuneSpec, job: Job) -> TuneResult:
    trials = Trials(spec, job)
    trials.enter("As it is", 0, trials.space.settings)
    winner, verdict = prove_largest(trials) if spec.goal is Goal.CONTEXT else _confirm(trials, _search(trials))
    print(verdict)
    return trials.result.model_copy(update={"winner": winner, "verdict": verdict})


def _search(trials: Trials) -> list[int]:
    """The finalists. The plan goes first, and so sets the size of all trials."""
    space, scores, known = trials.space, dict[int, float](), dict[tuple[object, ...], Entrant | None]()

    def entrant(point: Point) -> Entrant | None:
        if (spelt := tuple(point.values())) not in known:
            settings = space.realise(point)
            known[spelt] = Entrant(point["build"], settings) if settings else None
        return known[spelt]

    def identity(point: Point) -> tuple[int, str] | None:
        return (found.build, found.settings.model_dump_json()) if (found := entrant(point)) else None

    def cost(point: Point) -> float:
        """As long as the latest trial that loaded the same way. Reading weights is slower than mapping them."""
        like = (
            seconds
            for each, seconds in reversed(taken)
            if all(each[name] == point[name] for name in ("build", "loading"))
        )
        return next(like, 1.5 * taken[-1][1] if taken else 1)

    taken: list[tuple[Point, float]] = []
    climb = Climb(space.knobs, space.start, identity, cost)
    while (point := climb.next()) and len(trials.result.trials) < MOST_TRIALS - 30:
        for_confirming = (2 * LEAST_ROUNDS + 2) * cost(climb.best)
        if (climb.score and trials.seconds_left < for_confirming + cost(point)) or trials.seconds_left < 0 < len(
            scores
        ):
            break
        found = entrant(point)
        assert found
        number = trials.enter(space.label(point), found.build, found.settings)
        scores[number] = trials.run(number, to_beat=climb.score).score
        climb.tell(point, scores[number])
        taken += [(point, trials.durations[number])] if scores[number] else []
        if trials.shape:
            climb.knobs = (
                replace(space, longest_prompt=trials.shape.prompt_tokens).knobs if len(taken) == 1 else climb.knobs
            )
        trials.note(discarded=climb.discarded)
    if not scores:
        raise Refused(f"No settings fit with {space.context:,} tokens for each request. Ask for less.")
    best = entrant(climb.best)
    ranked = sorted(scores, key=lambda each: (trials.entrants[each] != best, -scores[each]))
    finalists = [each for each in ranked if each != BASELINE and scores[each] > CLOSE * climb.score]
    return finalists[: MOST_FINALISTS if trials.seconds_left > (3 * LEAST_ROUNDS + 2) * cost(climb.best) else 1]


def _confirm(trials: Trials, finalists: list[int]) -> tuple[int | None, str]:
    """In turns with the profile as it is, and with new runs: those that picked a finalist flatter it."""
    scores: dict[int, list[float]] = {number: [] for number in (BASELINE, *finalists)}
    failed: dict[int, str] = {}
    for lap in range(MOST_ROUNDS):
        running = [number for number in scores if number not in failed]
        is_clear = (
            lap
            and BASELINE in running
            and any(noise.paired(scores[BASELINE], scores[each]).is_real for each in running[1:])
        )
        is_late = trials.seconds_left < sum(trials.durations.get(number, 0) for number in running)
        if lap >= LEAST_ROUNDS and (is_clear or is_late or len(running) < 2):
            break
        for number in running[:: (-1) ** lap]:
            trial = trials.run(number, is_confirmation=True)
            scores[number].append(trial.score)
            failed |= {number: trial.problem} if trial.problem else {}
    return _judge(
        trials, {number: each for number, each in scores.items() if number not in failed}, failed.get(BASELINE)
    )


def _judge(trials: Trials, scores: dict[int, list[float]], baseline_problem: str | None) -> tuple[int | None, str]:
    candidates = trials.result.candidates
    finalists = sorted(scores.keys() - {BASELINE}, key=lambda number: -statistics.median(scores[number]))
    sound = [
        each for each in finalists if not noise.is_ruined(candidates[each].perplexity, candidates[BASELINE].perplexity)
    ]
    if not sound and baseline_problem:
        raise Refused(f"Nothing that was tried runs. As it is: {baseline_problem}")
    if not sound:
        return (
            None,
            "What was found fails the quality check. Keep the profile as it is."
            if finalists
            else "Nothing better was found.",
        )
    best = sound[0]
    if baseline_problem:
        return best, f"These settings run, and the profile as it is does not. {baseline_problem}"
    change = noise.paired(scores[BASELINE], scores[best])
    figures = f"{change}, in {len(scores[best])} interleaved runs"
    quality = (
        "It passes the quality check." if candidates[best].perplexity else "This build cannot be checked for quality."
    )
    if change.is_real and change.gain > 0:
        return best, f"Faster: {figures}. {quality}"
    if candidates[BASELINE].context < trials.spec.context:
        return (
            best,
            f"This is the fastest with the context that you asked for, which the profile lacks: {figures}. {quality}",
        )
    return None, f"Nothing beats the noise. The best came to {figures}."
