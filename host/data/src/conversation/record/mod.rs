//! Reads a record into a conversation. Each of its fields is used, named as unread, or refused.

mod checks;
mod message;
mod object;
mod preference;
mod tools;

use recipec_plan::Problem;
use recipec_plan::schema::{Fields, PreferenceLoss};
use serde_json::{Map, Value};

pub(super) use self::checks::check_size_and_markers;
use self::message::{REASONING, are_messages, truth};
use self::object::{Object, items, structure, text};
use super::{Conversation, Picture, Role, Turn, fault, mark_pictures};

type Result<T> = std::result::Result<T, Problem>;

const MESSAGES: [&str; 4] = ["conversations", "messages", "conversation", "json"];
const TASK: [&str; 2] = ["instruction", "prompt"];
const QUESTION: [&str; 3] = ["question", "query", "problem"];
const RESPONSE: [&str; 6] = ["output", "response", "completion", "solution", "answers", "answer"];
const CAPTION: [&str; 3] = ["txt", "caption", "captions"];
const CHOSEN: [&str; 4] = ["chosen", "chosen_messages", "chosen_response", "preferred_output"];
const REJECTED: [&str; 4] =
    ["rejected", "rejected_messages", "rejected_response", "non_preferred_output"];
const MEDIA: [&str; 4] = ["video", "videos", "audio", "audios"];

#[derive(Clone, Copy)]
pub(super) struct Reader<'a> {
    pub fields: &'a Fields,
    pub caption_prompt: &'a str,
    /// Whether the model reads pictures. For one that does not, `<image>` is text.
    pub sees: bool,
    pub preference: Option<PreferenceLoss>,
    /// Whether the record is to be answered. It then needs no answer, and loses any last one.
    pub only_asks: bool,
}

/// A conversation, and the names of what its record holds besides.
pub(super) type Read = (Conversation, Vec<String>);

pub(super) fn unsupported_medium(name: &str) -> Problem {
    fault(
        format!("video and audio are not supported: the record has `{name}`"),
        "train on text and pictures",
    )
}

fn refuse_preferences(record: &Object, is_caption: bool) -> Result<()> {
    // A picture's label is its class.
    let label =
        record.find(&["label"]).filter(|_| !is_caption && truth(record.get(&["label"])).is_some());
    record.find(&[&REJECTED[..], &CHOSEN, &["kto_tag"]].concat()).or(label).map_or(Ok(()), |name| {
        let hint = format!(
            "train on it with the `preference` recipe, or keep only the good answers; if the field means \
             something else, `--set 'data.fields.ignore=[\"{name}\"]'`"
        );
        Err(fault(format!("this is preference data, with answers to avoid: it has `{name}`"), hint))
    })
}

impl Reader<'_> {
    /// `embedded` are the pictures that came with the record, in a WebDataset sample.
    pub fn read(&self, record: Map<String, Value>, embedded: Vec<Picture>) -> Result<Read> {
        let mut record = Object::new(record, &self.fields.ignore);
        record.flatten("json", &self.fields.ignore);
        if let Some(name) = record.find(&MEDIA) {
            return Err(unsupported_medium(name));
        }
        match self.preference {
            Some(loss) => self.judged(record, embedded, loss),
            None => self.conversation(record, embedded, None),
        }
    }

    /// With a `judged` list of messages, the record holds only what comes before them.
    fn conversation(
        &self,
        mut record: Object,
        embedded: Vec<Picture>,
        judged: Option<Value>,
    ) -> Result<Read> {
        let Fields { image, caption, context, answers, .. } = self.fields;
        let (keys, id) = (record.keys(), record.get(&["id"]).clone());
        let [image, caption, context, answers] = [image, caption, context, answers]
            .map(|places| places.as_ref().map(|places| record.take_at(places)));
        let answers = judged.clone().or(answers);
        let is_mapped = caption.is_some() || context.is_some();
        let has_messages = !is_mapped
            && record
                .find(&MESSAGES)
                .is_some_and(|key| key != "json" || are_messages(record.get(&["json"])));
        let asks = [&TASK[..], &QUESTION, &["input", "context"]]
            .iter()
            .any(|names| record.mentions(names));
        let has_caption = record.find(&CAPTION).is_some();
        let is_exchange =
            asks && (answers.is_some() || record.find(&RESPONSE).is_some() || !has_caption);
        let is_caption = caption.is_some()
            || (!is_mapped && !has_messages && !is_exchange && record.mentions(&CAPTION));
        if self.preference.is_none() {
            refuse_preferences(&record, is_caption)?;
        }

        let named = image.unwrap_or_else(|| record.take(&["image", "images"]));
        let is_embedded = !embedded.is_empty();
        let mut pictures = if is_embedded { embedded } else { named_pictures(named)? };
        let mut turns = Vec::new();
        let mut inline = Vec::new();
        let mut unread = Vec::new();
        self.history(record.take(&["history"]), &mut turns, &mut inline)?;
        let earlier = turns.len();
        if has_messages {
            self.messages(record.take(&MESSAGES), &mut turns, &mut inline)?;
            judged.map_or(Ok(()), |answer| self.answer(answer, &mut turns, &mut inline))?;
        } else if self.only_asks && (is_caption || !(asks || is_mapped || pictures.is_empty())) {
            turns.push(self.turn(Role::User, self.caption_prompt));
        } else if is_caption {
            let captions = caption.unwrap_or_else(|| record.take(&CAPTION));
            let caption = text(first_of(captions, "captions after the first", &mut unread))?;
            checks::caption(&caption, &pictures, &keys)?;
            turns.extend([
                self.turn(Role::User, self.caption_prompt),
                self.turn(Role::Assistant, caption.trim()),
            ]);
        } else if context.as_ref().map_or(is_exchange, |question| !question.is_null()) {
            self.exchange(&mut record, [context, answers], &mut turns, &mut inline, &mut unread)?;
        } else {
            let hint = format!(
                "it has {keys}; name its question and answer with `data.fields.context` and \
                 `data.fields.answers`, or a picture's caption with `data.fields.caption`"
            );
            return Err(fault(
                "the record has no `conversations`, `messages`, instruction, caption or question",
                hint,
            ));
        }
        // The history comes after the system message, wherever that was given.
        let opening = turns[earlier..].iter().take_while(|turn| turn.role == Role::System).count();
        turns[..earlier + opening].rotate_left(earlier);
        for name in ["system_prompt", "system"] {
            let system = text(record.take(&[name]))?;
            if !turns.iter().any(|turn| turn.role == Role::System && turn.text() == system) {
                turns.insert(0, Turn::of_text(Role::System, &system));
            }
        }

        if !inline.is_empty() && !is_embedded {
            unread
                .extend((!pictures.is_empty() && pictures != inline).then(|| "images".to_owned()));
            pictures = inline;
        }
        if is_embedded || !has_messages {
            mark_pictures(&mut turns, pictures.len());
        }
        let variables =
            match structure(record.take(&["chat_template_kwargs"]), "`chat_template_kwargs`")? {
                Value::Null => Map::new(),
                Value::Object(variables) => variables,
                _ => {
                    return Err(fault(
                        "`chat_template_kwargs` is not an object",
                        "give each variable its name",
                    ));
                }
            };
        let tools = tools::tools(record.take(&["tools", "functions"]))?;
        let mut conversation = Conversation {
            place: String::new(),
            id,
            turns,
            pictures,
            tools,
            variables,
            judgement: None,
        };
        match self.only_asks {
            true => checks::finish_question(&mut conversation, self.sees)?,
            false => checks::finish(&mut conversation, self.sees, &mut unread)?,
        }
        unread.extend(record.rest());
        Ok((conversation, unread))
    }

    fn turn(&self, role: Role, text: &str) -> Turn {
        if self.sees { Turn::new(role, text) } else { Turn::of_text(role, text) }
    }

    /// Where the answer is judged, all before it is only context.
    fn answer(
        &self,
        messages: Value,
        turns: &mut Vec<Turn>,
        pictures: &mut Vec<Picture>,
    ) -> Result<()> {
        turns.iter_mut().for_each(|turn| turn.is_supervised &= self.preference.is_none());
        self.messages(messages, turns, pictures)
    }

    /// Pairs of a question and its answer, or messages.
    fn history(
        &self,
        history: Value,
        turns: &mut Vec<Turn>,
        pictures: &mut Vec<Picture>,
    ) -> Result<()> {
        let history = structure(history, "`history`")?;
        if are_messages(&history) {
            return self.messages(history, turns, pictures);
        }
        for pair in items(history) {
            let odd = |_| {
                fault("`history` is not a list of pairs", "write it as [[question, answer], …]")
            };
            let [question, answer] = <[Value; 2]>::try_from(items(pair)).map_err(odd)?;
            turns.extend([
                self.turn(Role::User, &text(question)?),
                self.turn(Role::Assistant, &text(answer)?),
            ]);
        }
        Ok(())
    }

    /// A question, in one field or several, and its answer. `chosen` are those that the user named.
    fn exchange(
        &self,
        record: &mut Object,
        chosen: [Option<Value>; 2],
        turns: &mut Vec<Turn>,
        pictures: &mut Vec<Picture>,
        unread: &mut Vec<String>,
    ) -> Result<()> {
        let [question, answer] = chosen;
        let is_vqa =
            record.find(&["question"]).is_some() && record.find(&["answers", "answer"]).is_some();
        let answer = answer.unwrap_or_else(|| {
            record.take(if is_vqa { &["answers", "answer"] } else { &RESPONSE })
        });
        let mut asked = match question {
            Some(question) => vec![question],
            None => [&TASK[..], &QUESTION, &["input"], &["context"]]
                .map(|names| record.take(names))
                .into(),
        };
        asked.retain(|part| !part.is_null());
        asked.dedup();
        // After a plain question, JSON text is what the model is to write.
        let has_turns =
            are_messages(&answer) && (!answer.is_string() || asked.iter().any(are_messages));
        match &mut asked[..] {
            [prompt] if are_messages(prompt) => {
                let start = turns.len();
                self.messages(prompt.take(), turns, pictures)?;
                turns[start..].iter_mut().for_each(|turn| turn.is_supervised = false);
            }
            [Value::Array(questions)] if questions.len() > 1 => {
                let answers = items(answer);
                if questions.len() != answers.len() {
                    let counts = format!("{} and {}", questions.len(), answers.len());
                    return Err(fault(
                        format!("questions and answers differ in number: {counts}"),
                        "give each question one answer",
                    ));
                }
                for (question, answer) in questions.drain(..).zip(answers) {
                    turns.extend([
                        self.turn(Role::User, &text(question)?),
                        self.turn(Role::Assistant, &text(answer)?),
                    ]);
                }
                return Ok(());
            }
            _ => {
                let parts =
                    asked.into_iter().flat_map(items).map(|part| Ok(text(part)?.trim().to_owned()));
                turns.push(self.turn(Role::User, &parts.collect::<Result<Vec<_>>>()?.join("\n\n")));
            }
        }
        if has_turns {
            return self.answer(answer, turns, pictures);
        }
        // SQuAD gives an answer's text beside its place.
        let answer = answer.get("text").cloned().unwrap_or(answer);
        let answer = text(first_of(answer, "answers after the first", unread))?;
        if answer.trim().is_empty() && !self.only_asks {
            return Err(fault(
                "an instruction has no response",
                "give it an `output`, `response`, `completion` or `answer`",
            ));
        }
        let reasoning = text(record.take(&REASONING))?;
        turns.push(Turn { reasoning, ..self.turn(Role::Assistant, &answer) });
        Ok(())
    }
}

/// Several answers to one question are alternatives.
fn first_of(alternatives: Value, others: &str, unread: &mut Vec<String>) -> Value {
    let mut alternatives = items(alternatives).into_iter();
    let first = alternatives.next().unwrap_or_default();
    unread.extend(alternatives.any(|other| other != first).then(|| others.to_owned()));
    first
}

fn named_pictures(names: Value) -> Result<Vec<Picture>> {
    let list =
        names.as_str().and_then(|text| serde_json::from_str(text).ok()).filter(Value::is_array);
    items(list.unwrap_or(names)).iter().filter(|name| *name != "").map(Picture::named).collect()
}
