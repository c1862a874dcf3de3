//! Escapes text from a report, a driver or a user's file, so that it stays text in each place that it is shown.

use std::fmt::Write;

/// Whether a character can steer a terminal, turn the direction of the text after it, or spoil XML.
pub fn is_harmful(letter: char) -> bool {
    letter.is_control() || matches!(letter, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{fffe}' | '\u{ffff}')
}

/// Makes text one line, with a space in place of each harmful character.
pub fn line(text: &str) -> String {
    text.replace(is_harmful, " ")
}

/// The same as [`line`] for text of several lines, such as a whole page, whose line feeds stay.
pub fn lines(text: &str) -> String {
    text.replace(|letter: char| letter != '\n' && is_harmful(letter), " ")
}

/// Escapes the text of an HTML or XML element, or of an attribute in double quotes. The result is ASCII, so it needs
/// no charset.
pub fn markup(text: &str) -> String {
    let mut out = String::new();
    for letter in line(text).chars() {
        match letter {
            '&' => out += "&amp;",
            '<' => out += "&lt;",
            '>' => out += "&gt;",
            '"' => out += "&quot;",
            ' '..='~' => out.push(letter),
            _ => _ = write!(out, "&#{};", u32::from(letter)),
        }
    }
    out
}

/// Escapes text for Markdown, anywhere but at the start of a line. Only a character that could act as markup is
/// escaped, so that a name like `Avg_*:0` or a rule like `x<-0.05` reads the same in the source.
pub fn markdown(text: &str) -> String {
    let letters: Vec<char> = line(text).chars().collect();
    // These delimiters act only in pairs.
    let paired = String::from_iter("*~$".chars().filter(|&letter| text.matches(letter).nth(1).is_some()));
    let may_hold_email = text.contains('@');
    let closes_emphasis =
        |&index: &usize| letters[index] == '_' && !letters.get(index + 1).is_some_and(|next| next.is_alphanumeric());
    let last_closer = (0..letters.len()).rfind(closes_emphasis);
    let mut out = String::new();
    for (index, &letter) in letters.iter().enumerate() {
        let before = letters[..index].last().copied();
        let after = letters.get(index + 1).copied();
        let is_markup = match letter {
            '|' | '`' => true,
            '\\' => after.is_none_or(|after| after.is_ascii_punctuation()),
            '*' | '~' | '$' => paired.contains(letter),
            '_' => !before.is_some_and(char::is_alphanumeric) && last_closer.is_some_and(|closer| closer > index),
            ']' => matches!(after, Some('(' | '[')),
            '<' => after.is_some_and(|after| after.is_alphabetic() || "/!?".contains(after)) || may_hold_email,
            '&' => after.is_some_and(|after| after.is_alphanumeric() || after == '#'),
            _ => false,
        };
        if is_markup {
            // Not every renderer honours a backslash before every one of these.
            let _ = write!(out, "&#{};", u32::from(letter));
        } else {
            out.push(letter);
        }
    }
    out
}

/// Escapes a field of CSV that a spreadsheet would otherwise take for a formula.
pub fn spreadsheet(text: &str) -> String {
    let text = line(text);
    if text.trim_start().starts_with(['=', '+', '-', '@']) { format!("'{text}") } else { text }
}

/// Makes text fit to be a part of a file's name.
pub fn file_name(text: &str) -> String {
    let plain = |letter: char| if letter.is_ascii_alphanumeric() || ".-_".contains(letter) { letter } else { '_' };
    text.chars().take(64).map(plain).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_acts() {
        assert_eq!(line("a\x1b[2J\nb\u{202e}"), "a [2J b ");
        assert_eq!(markup("<b a=\"&\">é"), "&lt;b a=&quot;&amp;&quot;&gt;&#233;");
        assert_eq!(markdown("<b>|[a](b) *c*"), "&#60;b>&#124;[a&#93;(b) &#42;c&#42;");
        assert_eq!(["=1+1", "\t@x", "a-b"].map(spreadsheet), ["'=1+1", "' @x", "a-b"]);
        assert_eq!(file_name("../a b"), ".._a_b");
    }

    #[test]
    fn markdown_leaves_metrics_and_rules_as_they_are() {
        let text = r#"ib/IB_write_Avg_*:0 b/t:\d+ lambda x:x<-0.05 label["rule1"]>=2"#;
        assert_eq!(markdown(text), text);
    }
}
