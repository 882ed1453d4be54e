//! Templates such as `"cart:{user.id}"`, checked against a function's arguments.

use proc_macro2::{Ident, TokenStream};
use quote::quote;
use syn::ext::IdentExt;
use syn::{Error, Expr, ExprLit, FnArg, Lit, LitStr, Member, Pat, Result, Signature};

/// The names that a function's arguments bind.
fn names(signature: &Signature) -> Vec<Ident> {
    let mut names = Vec::new();
    for input in &signature.inputs {
        match input {
            FnArg::Receiver(receiver) => names.push(Ident::new("self", receiver.self_token.span)),
            FnArg::Typed(typed) => bind(&typed.pat, &mut names),
        }
    }
    names
}

fn bind(pattern: &Pat, names: &mut Vec<Ident>) {
    match pattern {
        Pat::Ident(name) => names.push(name.ident.clone()),
        Pat::Reference(reference) => bind(&reference.pat, names),
        Pat::Struct(record) => record.fields.iter().for_each(|field| bind(&field.pat, names)),
        Pat::Tuple(tuple) => tuple.elems.iter().for_each(|part| bind(part, names)),
        Pat::TupleStruct(tuple) => tuple.elems.iter().for_each(|part| bind(part, names)),
        _ => {}
    }
}

pub struct Template {
    source: LitStr,
    format: LitStr,
    placeholders: Vec<Placeholder>,
}

struct Placeholder {
    value: TokenStream,
    is_quoted: bool,
    /// The text up to the next placeholder.
    separator: String,
}

impl Template {
    /// An expression of type `String`.
    pub fn text(&self) -> TokenStream {
        let format = &self.format;
        let values = self.placeholders.iter().map(|placeholder| &placeholder.value);
        quote!(::std::fmt::format(::core::format_args!(#format #(, #values)*)))
    }

    /// An expression that says whether other strings could give the same text, if any ever can.
    pub fn is_ambiguous(&self) -> Option<TokenStream> {
        let unquoted = self.placeholders.iter().filter(|placeholder| !placeholder.is_quoted);
        let module = quote!(::ringkeep_client::macro_support);
        let arguments = Vec::from_iter(unquoted.map(|Placeholder { value, separator, .. }| {
            quote!(((&#module::Argument(&#value)).as_text(), #separator))
        }));
        let source = &self.source;
        (arguments.len() > 1).then(|| {
            quote!({
                #[allow(unused_imports)]
                use #module::{IsNotText as _, IsText as _};
                #module::is_ambiguous(#source, &[#(#arguments),*])
            })
        })
    }
}

pub fn parse(template: &Expr, signature: &Signature) -> Result<Template> {
    let refuse = |message: String| Error::new_spanned(template, message);
    let Expr::Lit(ExprLit { lit: Lit::Str(literal), .. }) = template else {
        return Err(refuse("write a template in quotes, as in \"product:{id}\"".into()));
    };
    let (text, names) = (literal.value(), names(signature));
    let (mut rest, mut format) = (&text[..], String::new());
    let mut placeholders: Vec<Placeholder> = Vec::new();
    while let Some(at) = rest.find(['{', '}']) {
        format += &rest[..at];
        let is_escape = rest[at..].starts_with("{{") || rest[at..].starts_with("}}");
        if let Some(last) = placeholders.last_mut() {
            last.separator += &rest[..at + usize::from(is_escape)];
        }
        rest = &rest[at..];
        if is_escape {
            format += &rest[..2];
            rest = &rest[2..];
            continue;
        }
        let unmatched = || {
            refuse("the template has an unmatched brace; write {{ or }} for a brace itself".into())
        };
        let (inside, after) =
            rest.strip_prefix('{').and_then(|rest| rest.split_once('}')).ok_or_else(unmatched)?;
        if after.starts_with('{') && !after.starts_with("{{") {
            return Err(refuse(
                "put a separator between placeholders, or 1 and 23 would give the key of 12 and 3"
                    .into(),
            ));
        }
        let (path, style) = inside.split_once(':').unwrap_or((inside, ""));
        let mut parts = path.split('.');
        let first = parts.next().unwrap_or_default();
        let name = names.iter().find(|name| name.unraw() == first).ok_or_else(|| {
            let all: Vec<_> = names.iter().map(|name| name.unraw().to_string()).collect();
            let all = if all.is_empty() { "none".into() } else { all.join(", ") };
            refuse(format!("`{{{inside}}}` names no argument of this function, which has {all}"))
        })?;
        let field = |part| {
            syn::parse_str::<Member>(part)
                .map_err(|_| refuse(format!("`{part}` in `{{{inside}}}` is not a field's name")))
        };
        let fields = parts.map(field).collect::<Result<Vec<_>>>()?;
        placeholders.push(Placeholder {
            value: quote!(#name #(.#fields)*),
            is_quoted: style.ends_with('?'),
            separator: String::new(),
        });
        format += &format!("{{:{style}}}");
        rest = after;
    }
    let format = LitStr::new(&(format + rest), literal.span());
    Ok(Template { source: literal.clone(), format, placeholders })
}
