//! Tasks from tables and parameters, and the placeholders that name their values.

use std::io::Write;
use std::process::Stdio;

use serde_json::json;

use crate::harness::*;

#[track_caller]
fn printed(flags: &str, command: &[&str], stdin: &str) -> String {
    local(&format!("--keep-order {flags}"), command).feed(stdin).finish().exits(0).stdout
}

#[test]
fn awkward_cells_arrive_as_they_are_and_nothing_in_them_runs() {
    let scratch = Scratch::new();
    let cells =
        ["it's \"so\"", "$(touch x)", "`touch x`; touch x", "-n", "", " * ", "{index} {b} \\", "é,\n"];
    let csv: String = cells.iter().map(|cell| format!("\"{}\",2\n", cell.replace('"', "\"\""))).collect();
    let jsonl: String = cells.iter().map(|cell| format!("{}\n", json!({"a": cell, "b": 2}))).collect();
    let wanted: String = cells.iter().map(|cell| format!("[{cell}]2")).collect();
    for (source, text) in [("--csv", format!("a,b\n{csv}")), ("--jsonl", jsonl)] {
        for (flags, command) in [
            ("", &["printf", "%s", "[{a}]{b}"][..]),
            ("--shell", &["printf '[%s]%s' {a} $(({b}))"]),
            ("--shell", &["printf %s \"[{a}]\"'{b}'"]),
            ("--shell --direct", &["printf %s '[{a}]'{b}"]),
            ("--shell --env CELL=[{a}]", &["printf %s \"$CELL{b}\""]),
        ] {
            let mut run = local(&format!("{source} - --keep-order {flags}"), command);
            assert_eq!(run.current_dir(scratch.path("")).feed(&text).finish().exits(0).stdout, wanted);
        }
    }
    assert!(!scratch.path("x").exists());
}

#[test]
fn path_forms_take_apart_a_line_or_a_cell() {
    let wanted = "a b/c.tar c.tar.gz a b c.tar\n";
    for flags in ["--lines -", "--lines - --shell", "--lines - --param n=1"] {
        assert_eq!(printed(flags, &["echo", "{.}", "{/}", "{//}", "{/.}"], "a b/c.tar.gz"), wanted);
    }
    assert_eq!(printed("--csv -", &["echo", "{f.} {f/} {f//} {f/.}"], "f\na b/c.tar.gz"), wanted);
}

#[test]
fn parameters_are_crossed_with_each_other_and_with_one_source() {
    assert_eq!(printed("--param a=1,2 --param b=x,y", &["echo", "{a}{b}"], ""), "1x\n1y\n2x\n2y\n");
    assert_eq!(printed("--param a=1,2 --csv -", &["echo", "{b}{a}"], "b\nx\ny"), "x1\nx2\ny1\ny2\n");
    assert_eq!(printed("--param a=1,2 --array 7", &["echo", "{index}", "{}", "{a}"], ""), "0 7 1\n1 7 2\n");
    assert_eq!(printed("--param a=1,2 --lines - --env A={a}", &["echo"], "x"), "x\nx\n");
    local("--csv - --count 2", &["true"]).finish().exits(2).says("give one");
    local("--param a", &["true"]).finish().exits(2).says("size=1,2,4");
}

#[test]
fn a_named_input_is_an_object_in_results() {
    let cluster = cluster(&[1]);
    let (flags, text) = ("--jsonl - --param p=x", r#"{"n": 1.5, "l": [null]}"#);
    let wanted = [json!({"n": 1.5, "l": [null], "p": "x"})];
    let ran = on(&cluster, &format!("{flags} --json"), &["printenv", "KAON_INPUT"]).feed(text).finish();
    assert_eq!(ran.column("input"), wanted);
    assert_eq!(ran.column("stdout"), ["{\"n\": 1.5, \"l\": [null],\"p\":\"x\"}\n"]);
    submit(&cluster, flags, &["echo", "{n}", "{p/}"]).feed(text).finish().exits(0);
    about(&cluster, "wait last").exits(0);
    assert_eq!(about(&cluster, "results last --json").column("input"), wanted);
    assert_eq!(about(&cluster, "logs last").stdout, "1.5 x\n");
    assert_eq!(status(&cluster, "last")["command"], "echo {n} {p/}");
}

#[test]
fn rows_run_before_their_pipe_has_ended() {
    for (flags, header, rows) in
        [("--csv -", "Title\na;b\n", ["1;", "2;"]), ("--jsonl -", "", [r#"{"a":1}"#, r#"{"a":2}"#])]
    {
        let (mut run, mut stdout) = local(flags, &["echo", "{a}"]).stdin(Stdio::piped()).start_piped();
        let mut stdin = run.child.stdin.take().unwrap();
        write!(stdin, "{header}").unwrap();
        for (row, wanted) in rows.into_iter().zip(["1", "2"]) {
            writeln!(stdin, "{row}").unwrap();
            assert_eq!(read_line(&mut stdout), wanted);
        }
        drop(stdin);
        assert!(run.wait().success());
    }
}

#[test]
fn a_refused_table_leaves_no_job() {
    let cluster = cluster(&[]);
    let text = format!("name,size\n{}late\n", "a,1\n".repeat(50_000));
    submit(&cluster, "--csv -", &["echo", "{nmae}"])
        .feed("name\na")
        .finish()
        .exits(2)
        .says("did you mean {name}?");
    submit(&cluster, "--csv -", &["echo", "{name}"]).feed(&text).finish().exits(2).says("stdin, line 50002");
    let mut piped = submit(&cluster, "--csv -", &["echo", "{name}"]).stdin(Stdio::piped()).start();
    piped.process.child.stdin.take().unwrap().write_all(text.as_bytes()).unwrap();
    piped.finish().exits(2).says("stdin, line 50002");
    assert_eq!(about(&cluster, "jobs --json").exits(0).stdout, "");
}

#[test]
fn a_table_that_is_sent_while_it_is_read_is_stored_whole_or_not_at_all() {
    let (cluster, scratch) = (cluster(&[]), Scratch::new());
    let table = format!("a,b\n{}", format!("{},2\n", "x".repeat(1000)).repeat(6000));
    for (last_row, status) in [("short\n", 2), ("1,2\n", 0)] {
        std::fs::write(scratch.path("t.csv"), format!("{table}{last_row}")).unwrap();
        submit(&cluster, &format!("--csv {}", scratch.file("t.csv")), &["true"]).finish().exits(status);
    }
    assert_eq!(about(&cluster, "jobs --json").column("tasks"), [6001]);
}

#[test]
fn a_resume_knows_a_row_whose_header_was_respelt() {
    let scratch = Scratch::new();
    let flags = format!("--csv - --resume --joblog {}", scratch.file("log"));
    let run = |text: &str| local(&flags, &["echo", "{sample_id}"]).feed(text).finish().exits(0);
    run("Sample ID\na");
    assert_eq!(run("sample_id\na\nb").says("skipped: 1").stdout, "b\n");
    assert_eq!(run("sample_id,lane\na,1").says("no task is skipped").stdout, "a\n");
}

#[test]
fn a_sheet_with_sections_has_the_rows_of_its_table_alone() {
    let sheet =
        "[Header],,\nName,Run 7,\n\n[Data],,\nID,Name,Lane\n1,a,1\n2,b,1\n[Settings],,\nAdapter,ACGT,\n";
    for text in [sheet.into(), sheet.replace(",,\n", "\n").replace(",\n", "\n")] {
        assert_eq!(printed("--csv -", &["echo", "{ID}{Name}"], &text), "1a\n2b\n");
        assert_eq!(printed("--csv -", &["echo", "{Name}"], &text), "a\nb\n");
    }
}
