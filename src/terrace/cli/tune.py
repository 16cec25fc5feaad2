"""`terrace tune`: time tiles and stages on the GPU, and keep the winner in the cache."""

import argparse

from terrace.cli import files, flags

_EXAMPLES = """terrace tune model.mlir
terrace tune model.mlir --inputs in.npz --seconds 60"""


def register(commands: flags.Commands) -> None:
    summary = "find the fastest tiles and stages on this machine's GPU, for later compiles"
    parser = flags.command(commands, "tune", summary, _EXAMPLES, execute)
    parser.set_defaults(target="cuda")
    flags.add_calling(parser)
    parser.add_argument(
        "--seconds",
        type=flags.at_least(0, float),
        metavar="S",
        help="start no trial after so long (default: try every choice)",
    )


def execute(options: argparse.Namespace) -> int:
    from terrace.backends.cuda.records import words
    from terrace.cli import arrays
    from terrace.tuning import Trial, Tuner

    tuner, trials = Tuner(*files.request(options)), list[Trial]()
    with arrays.inputs(tuner.signature, options) as arguments:
        for trial in tuner.trials(arguments, options.seconds):
            trials.append(trial)
            fault = f": WRONG, as a result {trial.fault}" if trial.fault else ""
            print(f"{trial.milliseconds:10.4f} ms  {words(trial.tuning)}{fault}", flush=True)
    print(f"kept: {words(tuner.keep(trials).tuning)}")
    return int(any(trial.fault for trial in trials))
