"""Images in messages: how they get there, and that they are kept."""

import io
import json

import pytest
from PIL import ExifTags, Image
from playwright.sync_api import expect

from ds4jax.text.images import ImagePart
from tests.vision.pictures import noise, png, saved

pytestmark = pytest.mark.slow

GIVE = """([type, bytes, text]) => {
    const data = new DataTransfer();
    data.items.add(new File([new Uint8Array(bytes)], "given.png", { type: "image/png" }));
    for (const kind of text ? ["text/plain", "text/html"] : []) data.setData(kind, text);
    const options = { bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data };
    return !document.body.dispatchEvent(new (type === "paste" ? ClipboardEvent : DragEvent)(type, options));
}"""
NO_DATABASE = "indexedDB.open = () => { throw new Error('turned off'); }"


@pytest.fixture
def seeing_tab(new_tab, scripted_server):
    def open_tab(**options):
        (server := scripted_server()).model.image_pixels = 512 * 512
        expect((tab := new_tab(server, **options)).button("Image")).to_be_visible()
        return tab

    return open_tab


def give(tab, how, data, text=""):
    """Returns whether the page took the event for itself."""
    return tab.page.evaluate(GIVE, [how, list(data), text])


def pick(tab, data, name="picked.png"):
    with tab.page.expect_file_chooser() as chooser:
        tab.button("Image").click()
    chooser.value.set_files({"name": name, "mimeType": f"image/{name.split('.')[-1]}", "buffer": data})


def sent(tab):
    def read(part):
        return part.read() if isinstance(part, ImagePart) else part

    return [content if isinstance(content, str) else list(map(read, content)) for content in tab.sent()]


def downloaded(tab):
    with tab.page.expect_download() as download:
        tab.page.get_by_role("button", name="Download").first.click()
    return json.loads(download.value.path().read_text("utf-8"))["images"]


def test_pasted_dropped_and_picked_images_outlast_a_reload_and_go_with_their_chat(seeing_tab):
    tab = seeing_tab()
    assert give(tab, "paste", png(0)) and give(tab, "drop", png(1)) and give(tab, "drop", png(2))
    assert not give(tab, "paste", png(3), "cells of a table")
    pick(tab, png(4))
    expect(tab.page.locator("#attached img")).to_have_count(4)
    tab.page.get_by_label("Remove the image").nth(2).click()
    assert len(downloaded(tab)) == 3  # which waits for the deletion: a reload would abort that
    tab.page.reload()
    tab.ask("Which?", "That.")
    tab.page.reload()
    expect(tab.page.locator("#turns img[src]")).to_have_count(3)
    assert tab.page.locator("#turns img").first.evaluate("(x) => x.decode().then(() => x.naturalWidth)") == 96
    tab.ask("Why?", "So.")
    assert sent(tab) == [[png(0), png(1), png(4), "Which?"], "That.", "Why?"]
    assert len(downloaded(tab)) == 3

    tab.page.once("dialog", lambda dialog: dialog.accept())
    tab.button("Delete Which?").click()
    assert downloaded(tab) == {}


def test_an_image_alone_is_a_message_and_an_edit_can_take_one_out(seeing_tab):
    tab = seeing_tab()
    give(tab, "paste", png(0))
    give(tab, "paste", png(1))
    tab.ask("", "Two.")
    expect(tab.chats).to_have_text(["An image"])
    tab.button("Regenerate").click()
    tab.until(lambda: len(tab.model.requests) == 2)
    assert sent(tab) == [[png(0), png(1)]]
    tab.wait()
    tab.button("Edit").click()
    tab.page.get_by_role("button", name="Remove the image").first.click()
    tab.page.get_by_label("Edited question").press("Enter")
    tab.until(lambda: len(tab.model.requests) == 3)
    assert sent(tab) == [[png(1)]]
    tab.button("Earlier version").click()
    expect(tab.page.locator("#turns img[src]")).to_have_count(2)


def test_a_large_photo_is_sent_upright_at_the_size_that_the_model_sees(seeing_tab):
    tab, exif = seeing_tab(), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    pick(tab, saved(noise(0, 512, 2048), "JPEG", exif=exif), "photo.jpeg")
    tab.ask("", "A photo.")
    assert Image.open(io.BytesIO(sent(tab)[0][0])).size == (256, 1024)


def test_what_cannot_be_added_is_named_and_the_text_stays(seeing_tab):
    tab = seeing_tab()
    tab.box.fill("Look")
    pick(tab, b"<b>no image</b>", "<i>notes.png")
    expect(tab.alert).to_have_text("<i>notes.png was not added: it is not an image that this browser can read.")
    tab.model.image_pixels = 0
    expect(tab.button("Image")).to_be_hidden()
    assert give(tab, "drop", png(0))
    expect(tab.alert).to_contain_text("this server takes no images")
    tab.box.press("Enter")
    assert tab.until(lambda: tab.model.requests) and sent(tab) == ["Look"]


def test_without_storage_an_image_is_sent_and_its_loss_does_not_end_the_chat(seeing_tab):
    tab = seeing_tab(script=NO_DATABASE)
    give(tab, "paste", png(0))
    expect(tab.alert).to_contain_text("will not keep it")
    tab.ask("one", "1")
    assert sent(tab) == [[png(0), "one"]]
    tab.page.reload()
    expect(tab.page.get_by_alt_text("Missing image")).to_be_visible()
    tab.ask("two", "2")
    assert sent(tab) == ["[An image is missing here.]\none", "1", "two"]
