from types import SimpleNamespace

from sglang_guard.engine.tenants.media import drop_hashes


def test_a_callers_hashes_go_wherever_a_batch_has_them_and_the_media_stay():
    def request(mm_hashes, **names):
        def item():
            return {"format": "processor_output", "pixel_values": [1], **names}

        return SimpleNamespace(mm_hashes=mm_hashes, image_data=[["a.png", item()], None], audio_data=item())

    named = request([["01", "02"], []], hash=1, pad_value=1_000_001)
    drop_hashes(named)
    assert named == request(None)


def test_an_embedding_request_gains_no_field():
    drop_hashes(request := SimpleNamespace(image_data="a.png"))
    assert vars(request) == {"image_data": "a.png"}
