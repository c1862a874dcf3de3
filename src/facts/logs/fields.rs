//! Reads the tables of the files in the folder `rules`.
//!
//! Deriving `Deserialize` instead would add about 200 KB to the program. The files are compiled in and the tests read all
//! of them, so a mistake in one is a panic.

use std::str::FromStr;

use toml::{Table, Value};

/// The keys of a table that have not been taken yet.
pub struct Fields(Table);

/// Makes a value from the keys of a table, and refuses a key that `read` did not take.
fn read_table<T>(table: Table, read: fn(&mut Fields) -> T) -> T {
    let mut fields = Fields(table);
    let value = read(&mut fields);
    assert_eq!(fields.0.keys().next(), None, "the log rules have an unknown key");
    value
}

pub fn read_file<T>(text: &str, read: fn(&mut Fields) -> T) -> T {
    read_table(text.parse().expect("the log rules are TOML"), read)
}

fn refuse(key: &str) -> ! {
    panic!("`{key}` in the log rules is missing, or has a value that it cannot have")
}

fn text(key: &str, value: Value) -> String {
    let Value::String(text) = value else { refuse(key) };
    text
}

fn number(key: &str, value: Value) -> u64 {
    value.as_integer().and_then(|number| number.try_into().ok()).unwrap_or_else(|| refuse(key))
}

impl Fields {
    pub fn value(&mut self, key: &str) -> Option<Value> {
        self.0.remove(key)
    }

    pub fn text(&mut self, key: &str) -> Option<String> {
        Some(text(key, self.value(key)?))
    }

    pub fn required_text(&mut self, key: &str) -> String {
        self.text(key).unwrap_or_else(|| refuse(key))
    }

    pub fn number(&mut self, key: &str) -> Option<u64> {
        Some(number(key, self.value(key)?))
    }

    /// False if the key is absent.
    pub fn flag(&mut self, key: &str) -> bool {
        self.value(key).is_some_and(|value| value.as_bool().unwrap_or_else(|| refuse(key)))
    }

    /// One of the variants of an enum.
    pub fn choice<T: FromStr>(&mut self, key: &str) -> Option<T> {
        Some(self.text(key)?.parse().unwrap_or_else(|_| refuse(key)))
    }

    /// Empty if the key is absent, as are the other lists.
    fn list(&mut self, key: &str) -> Vec<Value> {
        match self.value(key) {
            Some(Value::Array(values)) => values,
            Some(_) => refuse(key),
            None => Vec::new(),
        }
    }

    pub fn texts(&mut self, key: &str) -> Vec<String> {
        self.list(key).into_iter().map(|value| text(key, value)).collect()
    }

    pub fn numbers(&mut self, key: &str) -> Vec<u64> {
        self.list(key).into_iter().map(|value| number(key, value)).collect()
    }

    pub fn tables<T>(&mut self, key: &str, read: fn(&mut Fields) -> T) -> Vec<T> {
        let read_one = |value| if let Value::Table(table) = value { read_table(table, read) } else { refuse(key) };
        self.list(key).into_iter().map(read_one).collect()
    }
}

#[cfg(test)]
#[test]
#[should_panic(expected = "unknown key")]
fn an_unknown_key_is_refused() {
    read_file("lasting = true\nlsating = true", |fields| fields.flag("lasting"));
}
