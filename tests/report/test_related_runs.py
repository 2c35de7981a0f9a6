"""What the page shows of runs that belong together, and of what a store gained after its extraction."""

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from browsing import opened, serve
from helpers import QUIET, record
from scipy.special import log_softmax

import stepstore as ss

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*cut off")]
SPAN = {"prompt": [7, 7, 12], "step": [2, 3, 1], "entity": ["bird", "bird", "place"]}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Sampled texts with labels, their effects, their features, and another model on some of them."""
    folder = tmp_path_factory.mktemp("related")
    model = tiny.save(folder / "tiny", end_tokens=[tiny.END])
    main = record(folder / "store", model, tiny.PROMPTS[:4], temperature=1.0, repeats=5, max_new_tokens=8)
    ss.backward(main.select([0, 1]), name="a_few_effects", compute=QUIET)
    effects = ss.backward(main, name="effects", compute=QUIET)
    ss.label(main, pd.DataFrame(SPAN))
    main = ss.label(main.path, pd.DataFrame({"prompt": range(20), "rating": np.arange(20) * 7 % 5}))
    derive = {
        "score": ss.Direction("resid_post", 1, np.arange(32.0)),
        "sparse": ss.Derived(torch.relu, site="mlp_hidden", layer=0, top=3),
    }
    features = ss.replay(main, name="features", recording=ss.Recording(derive=derive), compute=QUIET)
    other = tiny.save(folder / "other", seed=1, end_tokens=[tiny.END])
    own = {"temperature": 1.0, "repeats": 5, "max_new_tokens": 8, "model_name": "another"}
    record(folder / "store", other, tiny.PROMPTS[:4], **own)  # This shares only the first step of each text.
    base = ss.replay(main.select(range(6, 20)), model=other, note="Before tuning.", compute=QUIET)
    return {"main": main, "effects": effects, "features": features, "base": base, "store": folder / "store"}


@pytest.fixture(scope="module", params=["report", "explorer"])
def url(request, runs):
    if request.param == "report":
        yield ss.write_report(runs["store"], runs["store"].with_name("report.html"), progress=False)
    else:
        with serve(runs["store"]) as explorer:
            yield explorer.url


def shown_numbers(texts):
    return [float(text.split()[-1].replace("\u2212", "-")) for text in texts]


def test_two_models_on_the_same_ids_are_coloured_by_their_divergence(browser, url, runs):
    main, base = runs["main"].select([7]), runs["base"].select([1])
    a, b = (log_softmax(each["logits"][0].dropna("step").to_numpy().astype(float), axis=1) for each in (main, base))
    kl = (np.exp(a) * (a - b)).sum(axis=1)
    with opened(browser, url, run="tiny/main", prompt=7) as page:
        page.do("select_option", "#run", "other/main")
        assert "#1 " in page.text_content("#about")  # The replay of a selection has other numbers.
        page.do("select_option", "#run", "tiny/main").do("click", "#to-pair").do(
            "select_option", "#right", "other/main"
        )
        np.testing.assert_allclose(page.titles("#sides [data-step]"), kl, atol=0.006)
        assert page.text_content("#pair-token").startswith(f"Step {kl.argmax()}:")
        assert "prediction of main (other) is from that of main (tiny)" in page.text_content("#pair-legend")
        page.do("click", '#sides [data-step="1"]').do(page.keyboard.press, "ArrowRight")
        assert page.text_content("#pair-token").startswith("Step 2:") and page.locator("#distance circle").count() == 2
        question = "ask('distance', {run: 'tiny/main', prompt: 7, other: 'other/main', partner: 1, step: 2})"
        x, y = (each["resid_post"][0, 2].to_numpy() for each in (main, base))
        expected = 2 * np.linalg.norm(x - y, axis=1) / (np.linalg.norm(x, axis=1) + np.linalg.norm(y, axis=1))
        np.testing.assert_allclose(page.evaluate(question)["values"], expected, atol=1e-3)


def test_texts_that_part_are_compared_up_to_that_step(browser, runs):
    with serve(runs["store"]) as explorer, opened(browser, explorer.url) as page:
        question = "prompt => ask('divergence', {run: 'tiny/main', prompt, other: 'other/main', partner: 1})"
        texts, tokens = runs["main"].table()["prompt_text"], runs["main"]["token"].to_numpy()
        sibling = next(each for each in texts.index[texts == texts[7]] if each != 7)
        assert len(page.evaluate(question, int(sibling))["values"]) == 1 + (tokens[sibling] != tokens[7]).argmax()
        assert page.evaluate(question, int(texts.index[texts != texts[7]][0])) is None


@pytest.mark.parametrize("name", ["main", "effects"])
def test_a_tokens_total_effects_stand_beside_its_dla(browser, url, runs, name):
    effects, dla = runs["effects"].select([7]), ss.dla(runs["main"].select([7]), heads=True)
    with opened(browser, url, run=f"tiny/{name}", prompt=7, step=2) as page:
        for kind, heads, mlp in (
            ("effect", effects["head_effect"], effects["mlp_effect"]),
            ("dla", dla["attn"], dla["mlp"]),
        ):
            expected = np.vstack([heads[0, 2].T, mlp[0, 2]])
            np.testing.assert_allclose(page.titles(f"#{kind} button"), expected.ravel(), atol=0.006)
        page.do("click", '#effect button[title^="layer 1, head 3"]')
        np.testing.assert_allclose(page.titles(), effects["head_effect"][0, :, 1, 3].dropna("step"), atol=0.006)
        assert "how likely the model is to write this whole text" in page.text_content("#legend")


def test_the_influence_on_a_later_label_leads_to_a_heads_examples(browser, url, runs):
    result = ss.influence(runs["effects"], target="rating").compute()
    with opened(browser, url, view="units", run="tiny/effects") as page:
        titles = page.do("select_option", "#outcome", "rating").tooltips("#influence button")
        expected = np.vstack([result["attn"].T, result["mlp"]]).ravel()
        np.testing.assert_allclose(shown_numbers(title.partition(" (")[0] for title in titles), expected, atol=0.006)
        page.do("click", '#influence button[title^="layer 1, head 2"]')
        highest = np.sort(runs["effects"]["head_effect"][:, :, 1, 2].max("step"))[::-1]
        np.testing.assert_allclose(shown_numbers(page.texts("#examples b")), highest, atol=0.006)


def test_a_span_is_found_and_coloured_on_the_tokens_that_were_read(browser, url):
    with opened(browser, url, **{"in": "tiny/main"}) as page:
        assert page.do("fill", "#search", "entity!=''").text_content("#matches") == "2 of 20"
        assert page.do("fill", "#search", "entity=bird role=user").text_content("#matches") == "0 of 20"
        assert page.do("fill", "#search", "entity=Bird rating>=0").text_content("#matches") == "1 of 20"
        assert page.text_content("#token").startswith("Step 2:") and "entity: bird" in page.text_content("#labels")
        assert [title[:11] for title in page.tooltips() if title.endswith("bird")] == ["step 2 read", "step 3 read"]
        assert page.texts("#legend .key") == ["bird"]
        assert page.do("select_option", "#colour", "label:role").texts("#legend .key") == ["user", "assistant"]


def test_stored_scores_and_sparse_features_show_at_each_step(browser, url, runs):
    features = runs["features"].select([7])
    with opened(browser, url, run="tiny/features", prompt=7, step=2) as page:
        score, *active = page.texts("#feature-list a")
        assert shown_numbers([score])[0] == pytest.approx(float(features["score"][0, 2, 0, 0]), abs=0.006)
        if isinstance(url, str):
            dense = features["sparse"][0, :, 0].dropna("step").to_numpy()
            assert [int(each.split()[0][1:]) for each in active] == np.argsort(-dense[2])[:3].tolist()
            page.do("click", "#feature-list a >> nth=1")
            np.testing.assert_allclose(page.titles(), dense[:, dense[2].argmax()], atol=0.006)


def test_a_part_that_is_hidden_again_does_not_shift_the_place_after_a_reload(browser, url):
    with opened(browser, url, 390, run="tiny/features", prompt=7, step=2) as page:
        page.do("click", ".to-list >> nth=0").do("select_option", "#run", "tiny/main").do("click", ".entry.current")
        page.evaluate("byId('step').scrollTop = 150")
        page.wait_for_timeout(400)
        assert page.do("reload").evaluate("byId('step').scrollTop") == pytest.approx(150, abs=2)


def test_a_run_tells_its_origin_and_note(browser, url):
    with opened(browser, url, view="runs", run="other/main") as page:
        assert "Before tuning." in page.text_content(".run.current")
        assert page.do("click", ".run.current dd a").text_content(".run.current h2") == "tiny/main"


def test_a_unit_that_another_run_lacks_gives_way_to_its_default(browser, url):
    with opened(browser, url, run="tiny/features", prompt=7, colour="unit:score:1:0", unit="score:1:0") as page:
        assert page.do("select_option", "#run", "other/main").text_content("#legend").startswith("Probability")
        assert page.do("click", "#to-units").is_visible("#no-unit") and not page.locator(".failed:visible").count()


def test_a_sampled_token_has_a_row_however_unlikely_it_was(browser, url, runs):
    main = runs["main"]
    ranks = (main["logits"] > main["token_logit"]).sum(main["logits"].dims[-1]).compute()
    prompt, step = (each.item() for each in ranks.argmax(...).values())
    with opened(browser, url, run="tiny/main", prompt=prompt, step=step) as page:
        assert page.locator("#alternatives tr").count() == 6 and page.locator("#alternatives tr.chosen").count() == 1
