import csv
import io

from bigbird_ckpt.data.formats.writers import write_csv


def test_text_stays_text_in_a_spreadsheet():
    guarded = ["=1+1", " @a", "-x", "\tb", "007", "3-4", "1E5", "1.10", "1" * 16]
    plain = ["a=b", "0", "17", "3 dogs", 'say "é",\ntwice']
    write_csv(file := io.BytesIO(), [dict(enumerate(x)) for x in (guarded, plain, [-1.5])])
    rows = csv.reader(io.StringIO(file.getvalue().decode("utf-8-sig"), newline=""))
    assert list(rows)[1:] == [[f"'{text}" for text in guarded], plain, ["-1.5"]]
