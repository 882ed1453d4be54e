//! Templates such as `"cart:{user.id}"`, checked against a function's arguments.

use proc_macro2::{Ident, TokenStream};
use quote::quote;
use syn::ext::IdentExt;
use syn::{Error, Expr, ExprLit, FnArg, Lit, Member, Pat, Result, Signature};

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

/// An expression of type `String`.
pub fn expand(template: &Expr, signature: &Signature) -> Result<TokenStream> {
    let refuse = |message: String| Error::new_spanned(template, message);
    let Expr::Lit(ExprLit { lit: Lit::Str(literal), .. }) = template else {
        return Err(refuse("write a template in quotes, as in \"product:{id}\"".into()));
    };
    let (text, names) = (literal.value(), names(signature));
    let (mut rest, mut format, mut values) = (&text[..], String::new(), Vec::new());
    while let Some(at) = rest.find(['{', '}']) {
        format += &rest[..at];
        rest = &rest[at..];
        if rest.starts_with("{{") || rest.starts_with("}}") {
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
        values.push(quote!(#name #(.#fields)*));
        format += &format!("{{:{style}}}");
        rest = after;
    }
    let format = syn::LitStr::new(&(format + rest), literal.span());
    Ok(quote!(::std::fmt::format(::core::format_args!(#format #(, #values)*))))
}
