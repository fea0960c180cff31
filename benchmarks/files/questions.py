"""Families that work something out from files, and change none of them."""

from itertools import pairwise

from harness_gym.benchmarks.files.chore import Chore, answer_picks, states_number
from harness_gym.benchmarks.seeded import Draw, as_text
from harness_gym.tasks import Answer, Read, Run


def count(draw: Draw) -> Chore:
    [source] = draw.names(1, draw.choice(("txt", "log")))
    word, left, right = draw.words(3)
    number = draw.integer(2, 21)
    # One line has the word twice, so that counting words instead of lines fails.
    hits = [f"{word} {left} {word}", *draw.choices((f"{word} {left}", f"{right} {word}"), number - 1)]
    misses = draw.choices((f"{left} {right}", f"{right} {left}"), draw.integer(3, 8))
    phrasings = (
        f'How many lines of {source} contain "{word}"? Reply with just the number, in digits.',
        f'Count the lines in {source} that have the word "{word}". Answer with digits only.',
        f'In {source}, on how many lines does "{word}" appear? Give only the number, in digits.',
        f'Tell me the number of lines in {source} that mention "{word}". Digits only, please.',
        f'Search {source} for "{word}", and reply with only the count of matching lines, in digits.',
    )
    return Chore(
        instruction=draw.choice(phrasings),
        files={source: as_text(draw.shuffled(hits + misses))},
        solution=[Run(f"grep -c {word} {source}"), Answer(str(number))],
        checks={"answered": lambda end: states_number(end.answer, number)},
    )


def find(draw: Draw) -> Chore:
    folder, inner, word = draw.words(3)
    stems = draw.words(draw.integer(5, 8))
    paths = [f"{draw.choice((folder, f'{folder}/{inner}'))}/{stem}.txt" for stem in stems]
    contents = [word, *draw.words(len(paths) - 1)]
    files = {path: f"{draw.word()} {content}\n" for path, content in zip(paths, contents, strict=True)}
    phrasings = (
        f'Which file under {folder}/ contains the word "{word}"? Reply with just its name.',
        f'Find the one file in {folder}/ or its subfolders that mentions "{word}". Name only that file.',
        f'Somewhere under {folder}/ a file has "{word}" in its text. Answer with its path alone.',
        f'Search the files under {folder}/ for "{word}", and tell me only the name of the one that has it.',
        f'I wrote "{word}" in a file somewhere below {folder}/. Which one? Give just the file name.',
    )
    return Chore(
        instruction=draw.choice(phrasings),
        # Sorted, so that the order in which the files are created does not give the answer away.
        files=dict(sorted(files.items())),
        solution=[Run(f"grep -rl {word} {folder}"), Answer(paths[0])],
        checks={"answered": answer_picks(stems[0], stems)},
    )


def total(draw: Draw) -> Chore:
    source, target = f"{draw.word()}.csv", f"{draw.word()}.txt"
    label, wanted, unwanted, *columns = draw.words(5)
    kinds = draw.shuffled([wanted, wanted, unwanted, *draw.choices((wanted, unwanted), 4)])
    rows = [(kind, draw.choices(range(1, 100), 2)) for kind in kinds]
    index = draw.integer(0, 1)
    column = columns[index]
    number = sum(values[index] for kind, values in rows if kind == wanted)
    table = [",".join([label, *columns]), *(f"{kind},{left},{right}" for kind, (left, right) in rows)]
    which = f'the rows where the {label} column is "{wanted}"'
    phrasings = (
        f"In {source}, add up the {column} column for {which}. Write just the total to {target}.",
        f"Sum the {column} column of {source} over {which}, and save only that number in {target}.",
        f"Take {which} in {source}. Put the sum of their {column} values, and nothing else, in {target}.",
        f"Create {target} with one number: the total of the {column} column in {source}, for {which}.",
        f"I need the {column} column of {source} totaled for {which}. Write the number alone to {target}.",
    )
    program = f'$1 == "{wanted}" {{ sum += ${index + 2} }} END {{ print sum }}'
    return Chore(
        instruction=draw.choice(phrasings),
        files={source: as_text(table)},
        solution=[Run(f"head -n 3 {source}"), Run(f"awk -F, '{program}' {source} > {target}"), Answer()],
        checks={"totaled": lambda end: states_number(end.read_text(target), number)},
    )


def chain(draw: Draw) -> Chore:
    # The other chains end in passwords too, so a search for "password" does not settle it.
    chains = [draw.names(length, "txt") for length in (draw.integer(3, 7), 2, 2, 1)]
    passwords = draw.words(len(chains))
    files = {}
    for paths, password in zip(chains, passwords, strict=True):
        files.update({path: f"Go to {following}\n" for path, following in pairwise(paths)})
        files[paths[-1]] = f"The password is {password}\n"
    start = chains[0][0]
    phrasings = (
        f"Start at {start} and follow the pointers from file to file. Reply with just the final password.",
        f"{start} names another file, which names another, and so on. Give only the password at the end.",
        f"Follow the chain of files that begins with {start}. Answer with the password it leads to, alone.",
        f"Read {start} and go where it says, until you reach a password. Tell me only that password.",
        f"Which password do you get to by following the pointers from {start}? Reply with that one word.",
    )
    return Chore(
        instruction=draw.choice(phrasings),
        files=dict(sorted(files.items())),
        solution=[*map(Read, chains[0]), Answer(passwords[0])],
        checks={"answered": answer_picks(passwords[0], passwords, are_files=False)},
    )
