"""The page, used in Chromium as a person would."""

import csv

import numpy as np
from PIL import Image

from tests.serving.browser import browser
from tests.serving.helpers import MARKUP, Known, image_file, needs_the_extra, running, wait_for

needs_the_extra()


def test_enter_the_token_drop_an_image_look_and_download(tmp_path):
    (photo := tmp_path / "<u>a.b.png").write_bytes(image_file())
    (text := tmp_path / "notes.txt").write_text("not a picture")
    (saved := tmp_path / "saved").mkdir()
    prediction = Known().predict(np.array(Image.open(photo)))
    with running(predictor=Known(), token="s3cr\xe9t") as server, browser(tmp_path / "profile") as tab:
        tab.call("Network.enable")
        tab.call("Runtime.enable")
        tab.call("Page.setDownloadBehavior", behavior="allow", downloadPath=str(saved))
        tab.call("Page.navigate", url=str(server.base_url))
        tab.until("document.querySelector('#login')?.checkVisibility()")
        tab.point_at("#token", click=True)
        tab.call("Input.insertText", text="s3cr\xe9t")
        tab.point_at("#login button", click=True)
        tab.until("$('classes').textContent.includes('sky, car') && $('login').hidden")

        tab.drop(text)
        tab.until("$('status').textContent.includes('not an image in a known format')")
        tab.drop(photo)
        tab.until("$('overlay').checkVisibility() && $('overlay').naturalWidth === 60")
        rows = tab.value("[...document.querySelectorAll('tr')].map(row => [...row.cells].map(c => c.textContent))")
        table = [dict(zip(rows[0], row, strict=True)) for row in rows[1:]]
        assert [(row["class"], row["area"]) for row in table] == [("car", "404"), (MARKUP, "164"), ("sky", "340")]
        assert tab.value("[$('counts').textContent, $('status').textContent]") == [
            f"car: 1, {MARKUP}: 1",
            "<u>a.b.png, 60 \xd7 40 pixels",
        ]
        tab.point_at("#rows tr")
        tab.until("$('mark').getBBox().x === 4 && $('mark').getBBox().width === 22")

        for count, link in enumerate(("#save-overlay", "#save-csv", "#save-json"), 1):
            tab.point_at(link, click=True)
            wait_for(
                lambda count=count: sum(f.suffix in (".jpg", ".csv", ".json") for f in saved.glob("*a.b*")) == count
            )
        files = {file.suffix: file for file in saved.iterdir()}
        assert files[".json"].read_text() == prediction.to_json()
        assert np.abs(np.array(Image.open(files[".jpg"])) - prediction.draw().astype(int)).mean() < 5
        with files[".csv"].open(encoding="utf-8-sig", newline="") as file:
            assert [row["class"] for row in csv.DictReader(file)] == ["sky", "car", f"'{MARKUP}"]

        chooser = tab.call("Runtime.evaluate", expression="$('file')")["result"]["objectId"]
        tab.call("DOM.setFileInputFiles", objectId=chooser, files=[str(text)])
        tab.until("$('status').textContent.includes('not an image') && $('result').hidden")  # and no stale result

    asked = [
        event["params"]["request"]["url"] for event in tab.events if event["method"] == "Network.requestWillBeSent"
    ]
    assert len(asked) > 5 and all(url.startswith((str(server.base_url), "blob:", "data:")) for url in asked)
    assert not [event for event in tab.events if event["method"] == "Runtime.exceptionThrown"]
