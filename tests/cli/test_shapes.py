"""Lists of shapes, for `bench` and `tune`."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tl_ext.cli import shapes
from tl_ext.gemm.desc import Shape


@pytest.mark.parametrize(
    "content",
    [
        b"M,N,K\n1,20,300\n4,50,600",
        b"\xef\xbb\xbfm;n;k\r\n1;20;300\r\n;;\r\n4;50;600,0\r\n",
        "K\tN\tM\r\n300\t20\t1\r\n600\t50\t4\r\n".encode("utf-16"),
        b'Shapes of 3 models, 2026\n\n"Layer", "M", "N", "K"\n"q, k and v", 1, 20, 300\n\ngr\xf6\xdfe,4.0,50,600,\n',
        b"sep=;\nM;N;K;note\n1;20;300\n# slow\n4;50;600;a, b\n1;20;300\n",
        b"  M    N     K\r  1   20   300\r  4   50   600\r",
        b"| M | N | K |\n| 1 | 20 | 300 |\n| 4 | 50 | 600 |\n",
        b"# M,N,K\n1,20,300\n# the same N and K , or not\n4,50,600\n",
        b"M,N,K\n1,20,300\nK,N,M\n600,50,4\n",
        "\ufeffM N K\n1 20 300\n4 50 600\nMade by hand".encode("utf-16-be"),
        b"\xef\xbb\xbfM,N,K\n1,20,300\n\xef\xbb\xbfM,N,K\n4,50,600\n",
        b"| M | N | K |\n|--:|---|---|\n| 1 | 20 | 300 |\n| 4 | 50 | 600 |\n",
        b",layer,M,N,K\n0,q,1,20,300\n1,o,4,50,600\n2,Total,5,70,900\n,,,,\nExported on 2 May 2026\n(2 rows)\n",
        b"layer,M,N,K\nattention,,,\nq,1,20,300\nattention Total,1,20,300\no,4,50,600\nAverage,2.5,35,450\n",
        b"M,N,K,ms\n1,20,300,1.5\n4,50,600,2\nTotal,70,900,3.5\n,,,3.5\n",
        b"case,M,N,K\nmin,1,20,300\nmax,4,50,600\nCount,2,2,2\n",
        b'id,"what\r\nfor",M,N,K\r\n1,"a\n# b, ""c""\n7,8,9,10,11",1,20,300\r\n2,d,4,50,600\r\n',
        b'M,N,K,note\n1,20,300,with N and K swapped\n# a, "b\n4,50,600,"open\n',
    ],
)
def test_a_list_as_people_save_it(tmp_path, content):
    (tmp_path / "shapes.csv").write_bytes(content)
    assert shapes.read(tmp_path / "shapes.csv") == [Shape(1, 20, 300), Shape(4, 50, 600)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_numbers_as_sheets_spell_them(tmp_path, encoding):
    spellings = "4,096|4.096|4 096|4\xa0096|4’096|4096.0|4096,000|4,096.00|4.096,00|4.096E+03|4,096000e3|'4096|+4096"
    rows = "".join(f'Größe,{m},"{n}",300\n' for m, n in enumerate(spellings.split("|"), 1))
    (tmp_path / "shapes.csv").write_text("layer,M,N,K\n" + rows, encoding)
    assert shapes.read(tmp_path / "shapes.csv") == [Shape(m, 4096, 300) for m in range(1, 14)]


def test_a_sweep_is_no_total(tmp_path):
    (tmp_path / "shapes.csv").write_text("M,N,K\n1,10,100\n2,20,200\n3,30,300\n")
    assert shapes.read(tmp_path / "shapes.csv") == [Shape(m, 10 * m, 100 * m) for m in (1, 2, 3)]


@pytest.mark.parametrize("text", ["n,k\n20,300\n", "Unnamed: 0,n,k\n0,20,300\n", "#;N;K\n1;20;300\n"])
def test_layers_alone_get_the_usual_ms(tmp_path, text):
    (tmp_path / "shapes.csv").write_text(text)
    assert shapes.read(tmp_path / "shapes.csv") == [Shape(m, 20, 300) for m in shapes.ROWS]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("title\n1,20,300\n", "line 2: .*any order"),
        ("M,N,K,n\n", "line 1: two columns are named N"),
        ("M,N,K\n\n1,4,096,300\n", "line 3: it has 4 cells"),
        ("M,N,K,note\n1,4,096,300\n", "line 2: K must be a whole number, not '096'"),
        ("M;N;K\n1;4.000;300\n", "line 2: N is '4.000', which may be 4 or 4000; write it in plain digits"),
        ("M,N,K\n1,4.10E+03,300\n", "line 2: N is .*rounded"),
        ('M,N,K,note\n1,2,3,"a\nb"\n1,20.5,300\n', "line 4: N must be a whole number, not '20.5'"),
        ("M,N,K\n1,20,300\n4,50,600\n5,70,900\nThe end\n", "line 4: 5, 70, 900 are the columns' sums"),
        ("layer,M,N,K\nq,1,20,300\no;4;50;600\n", "line 3: .*such as M;N;K"),
        ("layer,M,N,K\nq,1,20,300\no,#REF!,#REF!,#REF!\n", "line 3: N must be"),
        ("M,N,K\n1,20,300\n#DIV/0!,50,600\n", "line 3: M must be"),
        ("M,N,K\n1,20\n", "line 2: K must be"),
        ("M,N,K\n0,20,300\n", "line 2: M must be from 1"),
        ("M (tokens),N,K\n7,20,300\n", "line 2: no column is named M"),
        ("M,N,K\n", "has no shapes"),
        pytest.param("M,N,K\n" + " " * 2**20, "may have 1048576 bytes", id="large"),
    ],
)
def test_an_ambiguous_list_names_the_line(tmp_path, text, message):
    (tmp_path / "shapes.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        shapes.read(tmp_path / "shapes.csv")


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from([b"", b"M,N,K\n", b"\xff\xfe"]), st.text('0123,;" \n.\0x').map(str.encode) | st.binary())
def test_any_list_gives_shapes_or_an_error(tmp_path, start, rest):
    (path := tmp_path / "shapes.csv").write_bytes(start + rest)
    try:
        assert min(min(shape) for shape in shapes.read(path)) >= 1
    except ValueError as error:
        assert "shapes.csv" in str(error)
