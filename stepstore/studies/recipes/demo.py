"""The demo, which extracts, attributes, probes, ranks units, scales them and writes a report."""

from collections.abc import Callable
from pathlib import Path

import stepstore as ss

_TEMPLATE = "Sentence:\n{text}\nThe same sentence, shortened to {words_wanted} words, would be:\n"
_TARGET = "words_wanted"


def run_demo(folder: Path, model_id: str, say: Callable[[str], object]) -> None:
    model = ss.load_model(model_id)
    sentences = Path(__file__).with_name("demo_sentences.jsonl")
    run = ss.extract(
        sentences, folder / "store", model=model, template=_TEMPLATE, decoding=ss.Decoding(max_new_tokens=48)
    )
    texts, errors = run.table(), ss.length_error(run, target=_TARGET)
    say(f"1. Stored {texts['n_steps'].sum():,} steps of {len(run)} prompts in {run.path}")
    say(f"   Asked for {texts[_TARGET][0]} words, the model wrote: {texts['completion'][0]!r}")
    say(f"   It misses the requested length by {float(errors['mae']):.1f} words on average.")

    attribution = ss.dla(run, heads=True).compute()
    remainder = float(abs(attribution["remainder"]).max())
    say(f"2. Heads, MLPs and the embedding add up to every logit within {remainder:.0e}.")
    (head,) = ss.top_components(ss.cwa(attribution, target=_TARGET, heads=True), 1)
    say(f"   The head with the highest CWA is head {(head.heads or [0])[0]} of layer {head.layer}.")

    scores = ss.probe(run).compute()
    best = ss.to_table(scores).nlargest(1, "r2").iloc[0]
    say(f"3. A ridge probe reads the step best from {best['site']} of layer {best['layer']}: R² {best['r2']:.2f}")
    say(f"   (position alone {best['r2_position']:.2f}, shuffled labels {best['r2_shuffled']:.2f}).")

    ranking = ss.units(run, site="attn_out", layer=1).compute()
    leaders = ", ".join(f"{row.unit} (R² {row.r2:.2f})" for row in ss.to_table(ranking).head(3).itertuples())
    say(f"4. The units of attn_out in layer 1 that follow the step best: {leaders}.")

    conditions = {f"top10_x{factor}": ss.Scale(ss.top_units(ranking, 10), factor) for factor in (-5, 5)}
    edited = ss.sweep(run, conditions, model=model)
    say(f"5. Scaling the best 10 changes the mean length from {texts['words'].mean():.1f} words")
    for name, result in edited.items():
        means = ss.evaluate(result)["mean"].to_series()
        say(f"   to {means['words']:.1f} at a factor of {name.rpartition('x')[2]}, where {means['looping']:.0%} loop")
    say(f"6. Open the report: {ss.write_report(folder / 'store', folder / 'report.html', target=_TARGET)}")
