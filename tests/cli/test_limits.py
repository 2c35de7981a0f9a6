"""Every whole number in an option has a limit, past which the answer is one line."""

import contextlib
import io
import json
import os
import resource

import click
import pytest
from processes import started

import stepstore as ss
from stepstore.cli import cli, main
from stepstore.cli.parsing import INTEGERS


def commands(group=cli, words=()):
    for name, command in group.commands.items():
        if isinstance(command, click.Group):
            yield from commands(command, (*words, name))
        else:
            yield " ".join((*words, name)), command


def sound_arguments(run, model):
    edit, site = "--run new --store new", "--site mlp_out --layer 0"
    return {
        "extract": f"p.jsonl new --model {model}",
        "replay": f"{run} --model {model} {edit}",
        "prompts": "word-count --out new.jsonl",
        "export": f"{run} new",
        "cwa": f"{run} --target n --allow-cut-off",
        "lengths": f"{run} --target n --allow-cut-off",
        "probe": f"{run} --kind mlp",
        "units": f"{run} {site} --kind mlp",
        "active": f"{run} {site} --unit 0",
        "direction": f"{run} {site} --of step=0 --minus step=1 --out new.json",
        "pca": f"{run} {site}",
        "pool": f"{run} {site}",
        "backward": f"{run} {edit}",
        "influence": f"{run} --target words",
        "scaling-for": f"{run} --target words --change 1",
        "intervene": f"{run} {site} --zero {edit}",
        "sweep": f"{run} --ranking units.csv {edit}",
        "control": f"{run} p.jsonl --target n --exact {edit}",
        "scan": f"{run} --site mlp_out --zero",
        "diff": f"{run} --baseline {run}",
        "compare": f"{run} {run}",
        "rating-sheet": f"{run} --out new",
        "study word-count": f"--base {model} --out new",
        "study length-units": f"--data p.jsonl --model {model} --out new",
        "finetune": f"p.jsonl --model {model} --out new",
    }


def try_absurd_options(folder, run, model):
    """Write what each command says to a file. The caps end this process if one of them sets to work."""
    resource.setrlimit(resource.RLIMIT_CPU, (90, 90))
    resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))
    os.chdir(folder)
    for name, command in commands():
        for option in command.params:
            is_count = option.type in (click.INT, INTEGERS) or (
                option.name in ("prompt_steps", "logits") and not option.is_flag
            )
            for value in (10**9, 10**30) if is_count else ():
                if option.name == "seed" and value < 2**64:
                    continue
                said, status = io.StringIO(), 0
                arguments = [*name.split(), *sound_arguments(run, model).get(name, run).split(), option.opts[0]]
                with contextlib.redirect_stdout(said), contextlib.redirect_stderr(said):
                    try:
                        main([*arguments, str(value)])
                    except SystemExit as stop:
                        status = stop.code
                    except Exception as error:
                        print(repr(error))
                with open("answers.jsonl", "a") as file:
                    print(json.dumps([name, option.opts[0], value, status, said.getvalue()]), file=file)


@pytest.mark.slow
def test_every_absurd_number_is_refused_in_one_line(tmp_path, run, model_folder):
    row = {"prompt": "Hi", "n": 2, "reference": "a", "text": "a b", "summaries": ["a"]}
    (tmp_path / "p.jsonl").write_text(json.dumps(row))
    ss.save(ss.units(run, site="mlp_out", layer=0), tmp_path / "units.csv")
    process = started(try_absurd_options, tmp_path, run.path, model_folder)
    process.join()
    answers = list(map(json.loads, (tmp_path / "answers.jsonl").read_text().splitlines()))
    assert process.exitcode == 0 and len(answers) > 200, answers[-1]
    # Status 2 would mean that the other arguments are wrong.
    wrong = [each for each in answers if each[3] != 1 or len(each[4].splitlines()) != 1]
    assert not wrong, "\n".join(map(str, wrong))
