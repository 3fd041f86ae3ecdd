"""Everyday questions for training the example adapters, from model-written topics and forms."""

import random

THINGS = """
a bicycle, a library, a volcano, a rainbow, a compass, a piano, a garden, a museum, a lighthouse,
a desert, a dictionary, a telescope, a refrigerator, a passport, a bank account, a calendar,
a river, a glacier, a camera, a microwave, a forest, a bridge, an umbrella, an elephant, an airport,
a battery, a magnet, a password, a recipe, a vaccine, a thunderstorm, a spreadsheet, a marathon,
a honeybee, a candle, a map
"""
SUBJECTS = """
sleep, exercise, coffee, music, reading, recycling, breakfast, friendship, history, chess, swimming,
rain, chocolate, the internet, the ocean, the moon, gravity, electricity, photography, travel,
cooking, yoga, football, poetry, science, winter, fresh fruit, sunlight, teamwork, gardening,
camping, painting, money
"""
TASKS = """
boil an egg, save money, learn a language, clean a window, fall asleep faster, make new friends,
bake bread, train a puppy, grow tomatoes, pack for a trip, study for an exam, write a good email,
stay warm in winter, fix a flat tire, start running, cook rice, wash a sweater, plan a party,
remember names, keep a room tidy, eat more vegetables, prepare for an interview, take better photos,
choose a gift, relax after work, learn to draw, care for a houseplant, drink more water, be on time,
paint a wall, read more books
"""
TEMPLATES = {
    THINGS: (
        "What is {}?",
        "Describe {}.",
        "Tell me a fact about {}.",
        "Explain to a child what {} is.",
    ),
    SUBJECTS: (
        "Why is {} important?",
        "Why do people like {}?",
        "Tell me about {}.",
        "Is {} good for us?",
    ),
    TASKS: (
        "How do I {}?",
        "What is the best way to {}?",
        "Give me a tip to {}.",
        "Is it hard to {}?",
    ),
}


def questions() -> list[str]:
    """Every question, in a fixed shuffled order."""
    asked = [
        template.format(topic.strip())
        for topics, templates in TEMPLATES.items()
        for topic in topics.split(",")
        for template in templates
    ]
    random.Random(0).shuffle(asked)
    return asked
