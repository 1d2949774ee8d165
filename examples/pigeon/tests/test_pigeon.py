import sayso
from sayso.testing import ChannelContract


class TestPigeon(ChannelContract):
    pass


async def test_the_installed_package_is_found_by_its_type(platform, tmp_path):
    admin = platform.user(1)
    settings = {
        "data_dir": tmp_path,
        "models": {"default": {"base_url": platform.settings["url"]}},  # A command asks no model.
        "channels": {"loft": {"type": "pigeon", "admins": [admin], **platform.settings}},
    }
    async with sayso.start(settings):
        await platform.say(admin, "/whoami")

        [answer] = await platform.until(platform.messages)

    assert f"loft:{admin}" in answer.text
