"""From a request with images to its tokens and patches. No engine runs."""

import base64
import hashlib
import io
import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image

from plait.config.checkpoint import Checkpoint
from plait.engine.messages import EngineInfo
from plait.errors import TOO_LONG, RequestError
from plait.frontend.requests import RequestMaker
from plait.scheduler.capacity import Capacity
from plait.server.apis.chat import ChatBody
from plait.server.apis.messages.request import MessagesBody
from plait.server.apis.responses.request import ResponsesBody
from plait.server.apis.responses.store import ResponseStore, Stored
from plait.server.apis.tokens import TokenizeBody
from plait.text.images import parts, patches, reader
from plait.text.template import Chat
from plait.text.tokenizer import Tokenizer
from support import tiny_vision
from support.places import outside_file
from support.tiny_vision import PAD, PAD_ID, data_url, image_part, picture, saved, text_part

WIDE, TALL = saved(picture(90, 41)), saved(picture(24, 70, seed=1))


def maker_for(folder, template=None, why_no_images=""):
    capacity = Capacity(999, 999, 1, 1, 1)
    info = EngineInfo(tiny_vision.VOCAB, 8, capacity, [], why_no_images=why_no_images)
    return RequestMaker(Checkpoint.open(folder), Tokenizer(folder, template), info)


@pytest.fixture(scope="module")
def maker(seeing):
    return maker_for(seeing())


@pytest.fixture
def decodes(monkeypatch):
    """The files that were decoded."""
    files, decoded = [], patches.decoded
    monkeypatch.setattr(patches, "decoded", lambda file: files.append(file) or decoded(file))
    return files


def user(*content):
    return {"role": "user", "content": list(content)}


def made(maker, *messages, salt=None, tenant=""):
    return maker.make(Chat(messages), None, salt, None, tenant)


def seen(maker, part):
    (image,) = made(maker, user(part)).images
    return image.rows, image.columns, image.patches().tobytes()


CALL = {"id": "a", "type": "function", "function": {"name": "look", "arguments": {}}}
CHAT = [
    user(text_part("Here:"), image_part(WIDE), image_part(TALL), text_part("Which?")),
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "a", "content": [image_part(WIDE), text_part("Done")]},
]


@pytest.mark.parametrize("template", [None, "Qwen3.5-think", "Qwen3.6", "Qwen3.8-27B"])
def test_tokens_and_patches_are_those_of_transformers(seeing, template):
    template = template and outside_file(f"published/templates/{template}.jinja").read_text()
    oracle, maker = tiny_vision.Oracle(seeing()), maker_for(seeing(), template)
    want, got = oracle.inputs(CHAT, chat_template=template), made(maker, *CHAT)
    assert got.prompt_token_ids == want["input_ids"][0].tolist()
    grids = [[1, 2 * one.rows, 2 * one.columns] for one in got.images]
    assert grids == want["image_grid_thw"].tolist()
    covered = [at for one in got.images for at in one.start + np.arange(one.rows * one.columns)]
    assert covered == np.flatnonzero(want["mm_token_type_ids"]).tolist()
    digests = [hashlib.sha256(one).digest() for one in (WIDE, TALL, WIDE)]
    assert [one.digest for one in got.images] == digests
    pixels = np.concatenate([one.patches() for one in got.images])
    mean, spread = np.array([oracle.processor.image_mean, oracle.processor.image_std])[..., None]
    scaled = torch.tensor((pixels / 255 - mean) / spread).float()[:, :, None].expand(-1, 3, 2, 16)
    assert pixels.dtype == np.uint8
    torch.testing.assert_close(scaled.flatten(1), want["pixel_values"])


def test_hints_move_with_the_images_before_them(maker):
    def befores(*content):
        turn = user(*content, text_part("A"))
        got = made(maker, turn, {"role": "assistant", "content": "B"}, turn)
        tokens, image = got.prompt_token_ids, (tiny_vision.START_ID, PAD_ID, tiny_vision.END_ID)
        return [[one for one in tokens[:at] if one not in image] for at in got.requests[0].hints]

    assert befores(image_part(WIDE)) == befores() and len(befores()) == 3


def test_every_api_gives_the_same_prompt(maker):
    def block(file):
        return {"type": "image", "source": {"type": "base64", "data": data_url(file).split(",")[1]}}

    def item(file):
        return {"type": "input_image", "image_url": data_url(file), "detail": "auto"}

    def question(image):
        return user(text_part("Here:"), image(WIDE), image(TALL), text_part("Which?"))

    use = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
    result = {
        "type": "tool_result",
        "tool_use_id": "a",
        "content": [block(WIDE), text_part("Done")],
    }
    turns = [question(block), {"role": "assistant", "content": [use]}, user(result)]
    messages = MessagesBody(messages=turns, thinking={"type": "adaptive"})
    call = {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"}
    output = {"type": "function_call_output", "call_id": "a"}
    output["output"] = [item(WIDE), text_part("Done")]
    first, store = ResponsesBody(input=[question(item), call]), ResponseStore()
    store.put("", "resp_1", Stored(first.history, b'{"output": []}'))
    responses = ResponsesBody(input=[output], previous_response_id="resp_1")
    responses.recall(store, "")
    want = made(maker, *CHAT)
    for body in (ChatBody(messages=CHAT), messages, responses):
        (got,) = body.generations(maker, None)
        assert got.prompt_token_ids == want.prompt_token_ids
        assert [one.digest for one in got.images] == [one.digest for one in want.images]
        assert maker.lookup(body.prompts(maker)[0])[0].tolist() == want.requests[0].keys.tolist()
    assert messages.count(maker, "") == len(want.prompt_token_ids)
    assert TokenizeBody(messages=CHAT).tokens(maker, "") == want.prompt_token_ids


def test_only_an_image_makes_image_tokens(maker):
    quoted = text_part(tiny_vision.START + PAD + tiny_vision.END)
    got = made(maker, user(quoted, image_part(WIDE), quoted))
    (image,), tokens = got.images, got.prompt_token_ids
    assert (tokens.count(PAD_ID), tokens.count(tiny_vision.START_ID)) == (5 * 11, 1)
    assert quoted["text"] in maker.tokenizer.decode(tokens[: image.start - 1])
    raw = maker.make([5, PAD_ID, 6], None, None)
    assert (raw.prompt_token_ids, raw.images) == ([5, PAD_ID, 6], ())


def test_an_image_is_decoded_once_for_each_salt_and_tenant(maker, decodes):
    file = saved(picture(30, 50, seed=2))
    turn = user(image_part(file), image_part(file))
    first = made(maker, turn).images[1].patches()
    again = made(maker, turn).images[0]
    assert decodes == [file] and (again.rows, again.columns) == (6, 4)
    assert np.array_equal(again.patches(), first) and len(decodes) == 2
    block = {"type": "image", "source": {"type": "base64", "data": base64.b64encode(file)}}
    bodies = (
        ChatBody(messages=[turn]),
        MessagesBody(messages=[user(block)]),
        ResponsesBody(input=[user({"type": "input_image", "image_url": data_url(file)})]),
    )
    for _ in range(2):
        made(maker, turn, salt="other")
        for tenant, body in zip("abc", bodies, strict=True):
            body.generations(maker, None, tenant)
        assert len(decodes) == 6


def test_the_longest_unused_size_is_forgotten(seeing, decodes, monkeypatch):
    monkeypatch.setattr(reader, "MAX_REMEMBERED", 2)
    maker, (a, b, c) = maker_for(seeing()), (saved(picture(16, 16, seed)) for seed in range(3))
    for file in (a, b, a, c, a, b):
        made(maker, user(image_part(file)))
    assert decodes == [a, b, c, b]


def ways_to_save():
    """Each is a part, and the picture that it shows."""
    plain, exif = picture(40, 24), Image.Exif()
    exif[0x0112] = 6
    turned = saved(plain.transpose(Image.Transpose.ROTATE_90), exif=exif)
    # Its resolution is text, which Pillow reads but cannot write again.
    tags = struct.pack("<HHHIIHHI4sI", 2, 0x0112, 3, 1, 6, 0x011A, 2, 3, b"72", 0)
    odd = saved(plain.transpose(Image.Transpose.ROTATE_90), exif=b"II*\0\x08\0\0\0" + tags)
    palette, grey = plain.quantize(16), plain.convert("L")
    holed, whitened = plain.convert("RGBA"), plain.copy()
    holed.paste((0, 0, 0, 0), (0, 0, 9, 9))
    whitened.paste("white", (0, 0, 9, 9))
    cmyk = saved(plain.convert("CMYK"), "JPEG")
    frames = saved(palette, "GIF", save_all=True, append_images=[picture(40, 24, 1)])
    deep = saved(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257))
    wrapped = "DATA:image/jpeg;BASE64," + base64.encodebytes(saved(plain)).decode()
    return {
        "turned": (image_part(turned), plain),
        "turned, with an odd tag": (image_part(odd), plain),
        "pillow, with an odd tag": ({"type": "image", "image": Image.open(io.BytesIO(odd))}, plain),
        "unreadable exif": (image_part(saved(plain, exif=b"not TIFF data")), plain),
        "palette": (image_part(palette), palette.convert("RGB")),
        "grey": (image_part(grey), grey.convert("RGB")),
        "16 bits": (image_part(deep), grey.convert("RGB")),
        "alpha": (image_part(holed), whitened),
        "cmyk": (image_part(cmyk), Image.open(io.BytesIO(cmyk)).convert("RGB")),
        "animated": (image_part(frames), palette.convert("RGB")),
        "webp": (image_part(saved(plain, "WEBP", lossless=True)), plain),
        "bmp": (image_part(saved(plain, "BMP")), plain),
        "wrapped": ({"type": "image_url", "image_url": wrapped.replace("=", "")}, plain),
        "bytes": ({"type": "image", "image": saved(plain)}, plain),
        "pillow": ({"type": "image", "image": Image.open(io.BytesIO(turned))}, plain),
        "pillow alpha": ({"type": "image_pil", "image_pil": holed}, whitened),
    }


@pytest.mark.parametrize("name", WAYS := ways_to_save())
def test_images_as_people_save_them(maker, name):
    part, shown = WAYS[name]
    assert seen(maker, part) == seen(maker, image_part(shown))


def test_the_callers_pillow_image_is_not_turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    given = Image.open(io.BytesIO(saved(picture(40, 24), exif=exif)))
    file = parts.file_in({"type": "image", "image": given})
    assert Image.open(io.BytesIO(file)).size == (24, 40)
    assert given.size == (40, 24)


def claiming(width, height):
    """A small PNG whose header has this size."""
    header = b"IHDR" + struct.pack(">II", width, height) + WIDE[24:29]
    return image_part(WIDE[:12] + header + struct.pack(">I", zlib.crc32(header)) + WIDE[33:])


def url(text):
    return {"type": "image_url", "image_url": {"url": text}}


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        (url("https://example.invalid/a.png"), "Image 2 must come as data"),
        (url("a.png"), "opens no path"),
        (url("data:image/png;base64,é"), "not valid base64"),
        ({"type": "input_image", "file_id": "a"}, "no data"),
        ({"type": "image", "image": np.zeros((8, 8))}, "no data"),
        (image_part(b""), "damaged"),
        (image_part(WIDE[:-200]), "Image 2 cannot be read"),
        (image_part(WIDE[:-14] + bytes([WIDE[-14] ^ 1]) + WIDE[-13:]), "checksum"),
        (image_part(saved(picture(64, 64), "JPEG")[:-200]), "truncated"),
        (image_part(saved(picture(8, 8), "TIFF")), "none of the formats"),
        (claiming(8193, 8192), "8193 by 8192 pixels"),
        (claiming(1 << 20, 1 << 20), "far more pixels"),
        (claiming(201, 1), "aspect ratio"),
        ({"type": "video_url", "video_url": {"url": "a"}}, "'video_url'"),
    ],
)
def test_a_bad_image_is_refused_each_time(maker, part, cause):
    for _ in range(2):
        with pytest.raises(RequestError, match=cause):
            made(maker, user(image_part(TALL), part))


def test_limits_are_checked_before_anything_is_decoded(maker, decodes):
    new = image_part(picture(16, 16, seed=3))
    with pytest.raises(RequestError, match="images have 1284") as refusal:
        made(maker, user(new, *[claiming(8000, 8000)] * 5))
    assert refusal.value.code == TOO_LONG
    with pytest.raises(RequestError, match="at most 2048 images"):
        made(maker, user(*[new] * 2049))
    with pytest.raises(RequestError, match="33554433 bytes"):
        made(maker, user(new, {"type": "image", "image": bytes(parts.MAX_IMAGE_BYTES + 1)}))
    assert not decodes


def test_an_image_that_the_model_would_not_see_is_refused(maker, seeing):
    with pytest.raises(RequestError, match="not 'system'"):
        made(maker, {"role": "system", "content": [image_part(WIDE)]}, user(text_part("A")))
    blind = maker_for(seeing(), "{{ messages[0].content }}")
    with pytest.raises(RequestError, match="its template shows 0"):
        made(blind, user(image_part(WIDE)))


def test_a_model_without_its_tower_says_why(start, seeing):
    with pytest.raises(RequestError, match=r"takes no images\. --language-model-only"):
        start(seeing(), language_model_only=True).chat([user(image_part(WIDE))])
